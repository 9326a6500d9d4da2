"""Any table of timed requests."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.analysis.columns import split_by
from helmeff_ray.interop import run_table
from helmeff_ray.interop.columns import BATCH_SIZE, OUTPUT_TOKENS, PROMPT_TOKENS, Column, plain
from helmeff_ray.interop.imported import Imported, Importer, ImportOptions
from helmeff_ray.interop.tabular.reader import Mask, RequestTable, read_table
from helmeff_ray.interop.tabular.values import BLANK_WORDS
from helmeff_ray.store.schema import SUCCEEDED

_SHORTEST_RUNTIME_S = 1e-9
_COLUMNS = (
    PROMPT_TOKENS,
    replace(OUTPUT_TOKENS, least=1),
    # Only headings that say "seconds": a bare "latency" may be in milliseconds.
    Column(
        "runtime_s",
        float,
        ("latency_s", "end_to_end_latency_s", "runtime_seconds"),
        required=True,
        may_be_blank=False,
        least=_SHORTEST_RUNTIME_S,
    ),
    Column("first_token_s", float, ("ttft_s",)),
    Column("runtime_std_s", float),
    Column("chunk_times_s", list),
    Column("first_chunk_tokens", int, least=1),
    Column("requested_prompt_tokens", int, least=1),
    Column("requested_output_tokens", int, least=1),
    BATCH_SIZE,
    Column("completions", int, ("num_completions",), least=1),
    Column("concurrency", int, ("max_concurrency", "concurrent_requests", "num_concurrent_requests"), least=1),
    Column("warmup", bool, ("is_warmup", "warmup_run", "warmup_request")),
    Column("tp", int, ("tp_size", "tensor_parallel", "tensor_parallel_size"), least=1),
    Column("pp", int, ("pp_size", "pipeline_parallel", "pipeline_parallel_size"), least=1),
    Column("gpus", int, ("num_gpus", "n_gpus", "gpu_count")),
    Column("model", str, ("model_name", "model_id", "llm")),
    Column("device", str, ("device_name", "gpu_name", "gpu_type", "gpu_model", "accelerator", "hardware", "gpu")),
    Column("dtype", str, ("torch_dtype",)),
    Column("backend", str, ("engine", "framework")),
    Column("provider", str),
    Column("quantization", str, ("quant",)),
    Column("answered_by", str),
    *(Column(name, str, may_be_nested=False) for name in ("target", "kind", "caveat")),
)
# Rows that differ in one of these are not measurements of the same thing.
_SET_UP = ("model", "provider", "backend", "quantization", "tp", "pp", "gpus", "dtype", "device", "kind")
# Those of them that a target records.
_RECORDED = ("tp", "pp", "gpus", "dtype", "device", "kind")
_KINDS = {"idealized": "idealized", "idealised": "idealized", "denoised": "denoised"}
# A blank in one of these means 1.
_SIZES = ("batch_size", "completions", "concurrency")
_SMALL_UNIT = re.compile(r"([^a-zA-Z](ms|us|ns|msecs?)|[a-z]Ms|(?i:millis|milliseconds|microseconds))\W*$")


def read_run_table(path: Path, options: ImportOptions) -> list[Imported]:
    targets = read_trial_table(path, options, run_table.OWN_COLUMNS)
    for target in targets:
        run_table.restore(target)
    return targets


def read_trial_table(path: Path, options: ImportOptions, more_columns: Sequence[Column] = ()) -> list[Imported]:
    table = read_table(path, (*_COLUMNS, *more_columns), options.columns)
    failed = table.failures.failed
    table.refuse_faults(except_in=failed)
    _refuse_late_first_tokens(table)
    if "kind" in table.headings:
        kinds = _kinds(table, overridden=options.kind is not None)
        table.values = table.values.drop_columns("kind").append_column("kind", kinds)
    for name in ("target", "model"):
        _refuse_unplaced_rows(table, name)

    rows = table.values.append_column("status", table.failures.status()).append_column("error", table.failures.error())
    file_name = path.name.removesuffix(".gz").rsplit(".", 1)[0]
    notes = [*_notes(table), *table.guess_notes(["batch_size"], options.columns)]
    targets = []
    for name, own_rows in _named_groups(rows, file_name):
        for target in _by_set_up(name, own_rows):
            target.source_notes = notes
            targets.append(target)
    return targets


def _refuse_first(table: RequestTable, rows: Mask, problem: str) -> None:
    refused = rows & ~table.failures.failed
    if refused.any():
        row = int(refused.argmax())
        raise table.error_at(row, problem.format(**table.values.slice(row, 1).to_pylist()[0]))


def _refuse_late_first_tokens(table: RequestTable) -> None:
    if "first_token_s" in table.headings:
        late = pc.greater(table.values["first_token_s"], table.values["runtime_s"]).fill_null(False).to_numpy()
        problem = "a first_token_s of {first_token_s} is more than its runtime_s of {runtime_s}. Both are seconds"
        _refuse_first(table, late, problem)


def _kinds(table: RequestTable, overridden: bool) -> pa.ChunkedArray:
    cells = table.values["kind"]
    texts = [text for text in pc.unique(cells).drop_null().to_pylist() if text.lower() not in BLANK_WORDS]
    if not overridden:
        unknown = pa.array([text for text in texts if plain(text) not in _KINDS], pa.string())
        problem = "kind {kind!r:.40} is neither idealized nor denoised. Correct it, or give --kind for the whole file"
        _refuse_first(table, pc.is_in(cells, unknown).to_numpy(), problem)
    kinds = pa.array([_KINDS.get(plain(text)) for text in texts], pa.string())
    return pc.take(kinds, pc.index_in(cells, pa.array(texts, pa.string())))


def _refuse_unplaced_rows(table: RequestTable, name: str) -> None:
    """A good row must name its target, and its model where there are several."""
    if name not in table.headings:
        return
    cells = table.values[name]
    names_the_target = name == "model" and "target" not in table.headings and _varies(cells)
    if name == "target" or names_the_target:
        _refuse_first(table, cells.is_null().to_numpy(), f"this row has no {name}, so it belongs to no target")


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
    good = rows.filter(SUCCEEDED)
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


def _notes(table: RequestTable) -> Iterator[str]:
    failures = table.failures
    if not (table.is_from_a_run or "trial_id" in table.headings):
        yield from failures.doubts()
        if failures.evidence:
            yield f"rows count as failed where {'; or '.join(failures.evidence)}"
    for name in _SIZES:
        if name in table.headings and (pc.max(table.values[name]).as_py() or 1) > 1:
            blank = table.values[name].is_null().to_numpy() & ~failures.failed
            if blank.any():
                yield f"{name} is blank in {blank.sum():,} of its rows, and taken to be 1"
    for name in ("runtime_s", "first_token_s"):
        if _SMALL_UNIT.search(table.headings.get(name, "")):
            yield f"{table.headings[name]!r} is read as seconds, despite its name; --scale multiplies all times"
    yield from table.ignored_notes()


OF_A_RUN = Importer(recognizes=lambda _, head: run_table.is_run_table(head), read=read_run_table)
IMPORTER = Importer(
    # It takes whatever no other importer knows, and says what the file lacks.
    recognizes=lambda path, _: not path.is_dir(),
    read=read_trial_table,
    suffixes=(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".gz"),
)
