"""The rows of an imported table, apart by what they were measured on."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.analysis.columns import split_by
from helmeff_ray.interop.columns import Column
from helmeff_ray.interop.imported import Imported
from helmeff_ray.interop.tabular.reader import Mask, RequestTable
from helmeff_ray.store.schema import SUCCEEDED

CONCURRENCY = Column(
    "concurrency",
    int,
    ("max_concurrency", "concurrent_requests", "num_concurrent_requests", "concurrent_users", "num_users", "users",
     "virtual_users", "vus", "num_clients"),
    least=1,
)  # fmt: skip
SET_UP_COLUMNS = (
    Column("tp", int, ("tp_size", "tensor_parallel", "tensor_parallel_size"), least=1),
    Column("pp", int, ("pp_size", "pipeline_parallel", "pipeline_parallel_size"), least=1),
    Column("gpus", int, ("num_gpus", "n_gpus", "gpu_count")),
    Column("model", str, ("model_name", "model_id", "llm")),
    Column("device", str, ("device_name", "gpu_name", "gpu_type", "gpu_model", "accelerator", "hardware", "gpu")),
    Column("dtype", str, ("torch_dtype",)),
    Column("backend", str, ("engine", "framework")),
    Column("provider", str),
    Column("quantization", str, ("quant",)),
    *(Column(name, str, may_be_nested=False) for name in ("target", "kind")),
)
# Rows that differ in one of these are not measurements of the same thing.
_SET_UP = ("model", "provider", "backend", "quantization", "tp", "pp", "gpus", "dtype", "device", "kind")
# Those of them that a target records.
_RECORDED = ("tp", "pp", "gpus", "dtype", "device", "kind")


def name_of(path: Path) -> str:
    return path.name.removesuffix(".gz").rsplit(".", 1)[0]


def targets_of(table: RequestTable, rows: pa.Table, file_name: str) -> list[Imported]:
    """Each with its rows as `trials`."""
    for name in ("target", "model"):
        _refuse_unplaced_rows(table, name)
    return [target for name, own_rows in _named_groups(rows, file_name) for target in _by_set_up(name, own_rows)]


def refuse_first(table: RequestTable, rows: Mask, problem: str) -> None:
    refused = rows & ~table.failures.failed
    if refused.any():
        row = int(refused.argmax())
        raise table.error_at(row, problem.format(**table.values.slice(row, 1).to_pylist()[0]))


def _refuse_unplaced_rows(table: RequestTable, name: str) -> None:
    """A good row must name its target, and its model where there are several."""
    if name not in table.headings:
        return
    cells = table.values[name]
    names_the_target = name == "model" and "target" not in table.headings and _varies(cells)
    if name == "target" or names_the_target:
        refuse_first(table, cells.is_null().to_numpy(), f"this row has no {name}, so it belongs to no target")


def _varies(cells: pa.ChunkedArray) -> bool:
    return pc.count_distinct(cells).as_py() > 1


def _named_groups(rows: pa.Table, file_name: str) -> Iterator[tuple[str, pa.Table]]:
    """By the target column; or else by model, if there are several. What is left goes by the file's name."""
    if "target" in rows.column_names:
        key = "target"
    elif "model" in rows.column_names and _varies(rows["model"]):
        key = "model"
    else:
        yield file_name, rows
        return
    for (name,), group in split_by(rows, key):
        yield name or file_name, group


def _by_set_up(name: str, rows: pa.Table) -> Iterator[Imported]:
    present = [key for key in _SET_UP if key in rows.column_names]
    good = rows.filter(SUCCEEDED) if "status" in rows.column_names else rows
    # A blank quantization means none. Elsewhere, a blank beside a single value means that value.
    varied = [key for key in present if _varies(rows[key]) or (key == "quantization" and len(pc.unique(good[key])) > 1)]
    for values, part in split_by(rows, *varied) if varied else [((), rows)]:
        labels = [_label(key, value) for key, value in zip(varied, values, strict=True)]
        stated = {key: pc.max(part[key]).as_py() for key in present if key in _RECORDED}
        set_up = {key: value for key, value in stated.items() if value is not None}
        yield Imported("/".join([name, *labels]), name, "imported", trials=part, **set_up)


def _label(key: str, value: object) -> str:
    if value is None:
        return f"no-{key}"
    return f"{key}{value}" if key in ("tp", "pp", "gpus") else str(value)
