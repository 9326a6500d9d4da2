"""The rows of an imported table, apart by what they were measured on."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.arguments import flag
from helmeff_ray.errors import InputError
from helmeff_ray.importers.imported import Imported
from helmeff_ray.models.fits.columns import split_by
from helmeff_ray.store.manifest import ServerLimits
from helmeff_ray.store.schema import SUCCEEDED
from helmeff_ray.workload.tables.columns import Column
from helmeff_ray.workload.tables.reader import Mask, RequestTable

CONCURRENCY = Column(
    "concurrency",
    int,
    ("max_concurrency", "concurrent_requests", "num_concurrent_requests", "concurrent_users", "num_users", "users",
     "virtual_users", "vus", "num_clients", "num_concurrency", "conc"),
    least=1,
)  # fmt: skip
_GPU_COUNTS = tuple(
    pattern.format(f"{word}{plural}")
    for word in ("gpu", "hardware", "device", "accelerator", "chip", "card")
    for plural in ("s", "")
    for pattern in ("num_{}", "n_{}", "num_of_{}", "number_of_{}", "no_of_{}", "{}_count", "{}_num", "{}_per_replica")
)
SET_UP_COLUMNS = (
    Column("tp", int, ("tp_size", "tensor_parallel", "tensor_parallel_size"), least=1),
    Column("pp", int, ("pp_size", "pipeline_parallel", "pipeline_parallel_size"), least=1),
    Column("dp", int, ("dp_size", "data_parallel", "data_parallel_size"), least=1),
    Column("ep", int, ("ep_size", "expert_parallel_size"), least=1),
    Column("gpus", int, (*_GPU_COUNTS, "total_gpus", "world_size")),
    Column("model", str, ("model_name", "model_id", "llm")),
    Column("device", str, ("device_name", "gpu_name", "gpu_type", "gpu_model", "accelerator", "hardware", "gpu", "hw")),
    Column("dtype", str, ("torch_dtype",)),
    Column("backend", str, ("engine", "framework")),
    Column("provider", str),
    Column("quantization", str, ("quant", "precision")),
    Column("kv_cache_dtype", str, ("kv_dtype", "kv_cache_type", "kv_cache_precision", "kv_cache_quantization")),
    Column("spec_decoding", str, ("speculative_decoding",)),
    *(Column(name, str, may_be_nested=False) for name in ("target", "kind")),
)
# Rows that differ in one of these are not measurements of the same thing.
_SET_UP = (
    "model", "provider", "backend", "quantization", "kv_cache_dtype", "spec_decoding", "tp", "pp", "dp", "ep", "layout",
    "gpus", "dtype", "device", "kind",
)  # fmt: skip
# Some of these columns are fields of a target, and it keeps the others among its engine's settings.
_FIELDS = ("device", "tp", "pp", "gpus", "dtype")
_SETTINGS = ("backend", "quantization", "kv_cache_dtype", "spec_decoding", "dp", "ep", "layout")
# In these, a blank means that the feature is off. Elsewhere, a blank beside a single value means that value.
_OFF_IF_BLANK = ("quantization", "spec_decoding", "layout")
_NOT_QUANTIZED = {"none", "no", "false", "auto", "bf16", "bfloat16", "fp16", "float16", "half", "fp32", "float32"}
# "4xH100" or "H100 x 4".
_COUNT_IN_DEVICE = re.compile(r"(?i)^(\d{1,3})\s*[x×*]\s*(?=\D)|(?:\s[x×*]\s*|(?<=[\dB])[x×*])(\d{1,3})$")
# The size of a server's KV cache differs a little from one start to the next.
_SAME_CACHE_RATIO = 1.05


def name_of(path: Path) -> str:
    return path.name.removesuffix(".gz").rsplit(".", 1)[0]


def targets_of(table: RequestTable, rows: pa.Table, file_name: str) -> list[Imported]:
    """Return the targets, each with its rows as `trials`."""
    for name in ("target", "model"):
        _refuse_unplaced_rows(table, name)
    for name in {*_SET_UP} & {field.name for field in rows.schema if field.type == pa.string()}:
        rows = rows.drop_columns(name).append_column(name, _spelled_alike(rows[name]))
    return [target for name, own_rows in _named_groups(rows, file_name) for target in _by_set_up(name, own_rows)]


def _spelled_alike(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A set-up that is typed as "vLLM" in one row and as "vllm" in the next is one set-up. The first spelling wins."""
    texts, first = pc.unique(cells).drop_null(), dict[str, str]()
    spellings = [
        first.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text) for text in texts.to_pylist()
    ]
    return pc.take(pa.array(spellings, pa.string()), pc.index_in(cells, texts))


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
    if "kv_cache_dtype" in rows.column_names:
        dtypes = pc.utf8_lower(rows["kv_cache_dtype"]).fill_null("auto")
        rows = rows.drop_columns("kv_cache_dtype").append_column("kv_cache_dtype", dtypes)
    present = [key for key in _SET_UP if key in rows.column_names]
    good = rows.filter(SUCCEEDED) if "status" in rows.column_names else rows
    varied = [key for key in present if _varies(rows[key]) or (key in _OFF_IF_BLANK and len(pc.unique(good[key])) > 1)]
    if "kv_cache_dtype" in varied and len(good) and not _varies(good["kv_cache_dtype"]):
        varied.remove("kv_cache_dtype")  # Only failed rows left it blank.
    for values, part in split_by(rows, *varied) if varied else [((), rows)]:
        labels = [_label(key, value) for key, value in zip(varied, values, strict=True)]
        stated = {key: pc.max(part[key]).as_py() for key in present}
        target = Imported("/".join([name, *labels]), name, "imported", stated.get("kind") or "idealized", part)
        describe_set_up(target, stated)
        yield target


def describe_set_up(target: Imported, stated: dict[str, Any]) -> None:
    """`stated` has the keys of a table's set-up columns. Its price follows the count of GPUs."""
    for key in _FIELDS:
        setattr(target, key, stated.get(key))
    if counted := _COUNT_IN_DEVICE.search(target.device or ""):
        target.device = _COUNT_IN_DEVICE.sub("", counted.string).strip()
        target.gpus = target.gpus or int(counted[1] or counted[2])
    if (replicas := stated.get("dp") or 1) > 1 and target.gpus is None:
        target.gpus = (target.tp or 1) * (target.pp or 1) * replicas
    target.engine_settings = {key: stated[key] for key in _SETTINGS if key in stated}
    if str(stated.get("quantization")).lower() in _NOT_QUANTIZED and "quantization" in stated:
        target.engine_settings["quantization"] = None


def pool_replicas(target: Imported, replicas: int) -> None:
    """Data-parallel replicas behind one address are one server, with the GPUs and the limits of them all."""
    target.gpus = (target.tp or 1) * (target.pp or 1) * replicas
    limits = target.limits.model_dump(exclude_none=True)
    target.limits = ServerLimits(**{key: value * replicas for key, value in limits.items()})
    target.notes.append(f"its {replicas} data-parallel replicas count as one server of {target.gpus} GPUs")


def _label(key: str, value: object) -> str:
    if value is None:
        return f"no-{key}"
    if key == "kv_cache_dtype":
        return f"kv-{value}"
    return f"{key}{value}" if isinstance(value, int) else str(value)


def _set_up_of(target: Imported) -> dict[str, Any]:
    """What is known of it. An engine setting of None is known to be off."""
    known = {key: getattr(target, key) for key in _FIELDS if getattr(target, key) is not None}
    return known | target.engine_settings | target.limits.model_dump(exclude_none=True)


def _first_difference(targets: Sequence[Imported]) -> str | None:
    values = defaultdict(set)
    for target in targets:
        for key, value in _set_up_of(target).items():
            values[key].add(value)
    if (sizes := values.get("kv_cache_tokens")) and max(sizes) <= _SAME_CACHE_RATIO * min(sizes):
        del values["kv_cache_tokens"]
    return next((key for key, found in values.items() if len(found) > 1), None)


def name_by_set_up(targets: Sequence[Imported]) -> None:
    """Targets that share a name and differ in their set-up gain labels that tell them apart, such as `/tp2`."""
    for name in {target.name for target in targets}:
        namesakes = [target for target in targets if target.name == name]
        if key := _first_difference(namesakes):
            for target in namesakes:
                target.name += f"/{_label(key, _set_up_of(target).get(key))}"
            name_by_set_up(namesakes)


def join_set_ups(first: Imported, later: Imported, source: Path) -> None:
    """`first` gains what only `later` says of their server."""
    if key := _first_difference([first, later]):
        raise InputError(f"{source} gives {first.name} another {key}. Import it apart, with {flag('--target')} NAME.")
    known = _set_up_of(later) | _set_up_of(first)
    for key in _FIELDS:
        setattr(first, key, known.get(key))
    first.engine_settings = later.engine_settings | first.engine_settings
    first.limits = ServerLimits(**{key: known.get(key) for key in ServerLimits.model_fields})
