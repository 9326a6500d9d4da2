"""InferenceX's (earlier InferenceMAX's) aggregated results: a table of closed-loop stages, with times in seconds."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from helmeff_ray.errors import InputError
from helmeff_ray.importers import summary_table
from helmeff_ray.importers.imported import Imported
from helmeff_ray.importers.set_ups import name_of
from helmeff_ray.importers.tools.results import Lengths
from helmeff_ray.workload.tables.columns import Column, candidates
from helmeff_ray.workload.tables.reader import RequestTable

_PER_GPU = tuple(Column(name, float) for name in ("output_tput_per_gpu", "tput_per_gpu"))
_POOL_SIZES = [f"{pool}_{size}" for pool in ("prefill", "decode") for size in ("num_workers", "tp", "ep")]
COLUMNS = (
    *summary_table.COLUMNS,
    *_PER_GPU,
    *(Column(name, int) for name in ("num_prefill_gpu", "num_decode_gpu", *_POOL_SIZES)),
    *(Column(name, bool) for name in ("disagg", "dp_attention", "decode_dp_attention")),
    Column("engine_mode", str),
)
# Its workflows draw each length uniformly from this share of `isl` or `osl` up to all of it.
_RANGE_RATIO = 0.8
# Where its times imply replies of at least this share of `osl`, the lengths were fixed.
_FIXED_SHARE = 0.96
_DERIVED = re.compile(r".*(intvty|itl|tput_per_gpu)|(std|p[\d.]+)_.*|infmax_model_prefix|is_multinode")


def has_its_columns(headings: Sequence[str]) -> bool:
    def has(column: Column) -> bool:
        return bool(candidates(headings, column, {}))

    return has(Column("conc", int)) and has(Column("isl", int)) and any(map(has, _PER_GPU))


def read_rows(table: RequestTable) -> list[Imported]:
    table.refuse_faults(except_in=table.failures.failed)
    # Its agentic runs have no lengths, and its offline runs no server.
    rows = [
        _as_stage(row)
        for row in table.values.to_pylist()
        if row["prompt_tokens"] and row.get("output_tokens") and row.get("engine_mode") != "offline"
    ]
    if not rows:
        raise InputError(f"{table.path} has no load test with an isl and an osl.")
    left_out = len(table.values) - len(rows)
    notes = [f"{left_out:,} of its rows are of agentic or offline runs, and are left out"] if left_out else []
    table.ignored = [heading for heading in table.ignored if not _DERIVED.fullmatch(heading)]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    stated = pa.table({name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)})
    targets = summary_table.targets_with_stages(table, stated, name_of(table.path), notes)
    for target in targets:
        target.kind, target.is_named = "denoised", "target" in stated.column_names
    return targets


def _as_stage(row: dict[str, Any]) -> dict[str, Any]:
    row |= {column.name: row.get(column.name) or None for column in summary_table.WAIT_COLUMNS}
    prefill, decode = row.get("num_prefill_gpu") or 0, row.get("num_decode_gpu") or 0
    is_split = bool(row.get("disagg") and prefill and decode)
    gpus = prefill + decode if is_split else row.get("gpus") or max(prefill, decode) or None
    ratio = 1 if _implied_output_tokens(row) >= _FIXED_SHARE * row["output_tokens"] else _RANGE_RATIO
    for name in ("prompt_tokens", "output_tokens"):
        row[name], row[f"{name}_std"] = Lengths.uniform(ratio * row[name], row[name])
    # Output throughput is counted for each GPU that decodes.
    decoding_gpus = decode if is_split else gpus or (row.get("tp") or 1) * (row.get("pp") or 1)
    tokens_per_s = (row.get("output_tput_per_gpu") or 0) * decoding_gpus or None
    return row | {
        "target": row.get("target") or row.get("model"),
        "arrivals": "users",
        # A runner's name, such as "h200-nv" or "cluster:b200-dgxc".
        "device": re.sub(r"^.*:|[-_].*", "", row.get("device") or "").upper() or None,
        "spec_decoding": None if str(row.get("spec_decoding")).lower() in ("none", "false") else row["spec_decoding"],
        "gpus": gpus,
        "layout": _layout(row, is_split),
        "caveat": "its prefill and decode ran on separate GPUs" if is_split else row.get("caveat"),
        "output_tokens_per_s": tokens_per_s,
        "requests_per_s": tokens_per_s and tokens_per_s / row["output_tokens"],
    }


def _implied_output_tokens(row: dict[str, Any]) -> float:
    """0 if its times do not tell."""
    for statistic in ("mean", "p50"):
        first_s, token_s, runtime_s = (row[f"{wait}_{statistic}_s"] for wait in ("first_token", "token", "runtime"))
        if first_s and token_s and runtime_s:
            return float(1 + (runtime_s - first_s) / token_s)
    return 0


def _layout(row: dict[str, Any], is_split: bool) -> str | None:
    """What `tp` and `ep` do not say, such as "prefill2xtp4ep4+decode1xtp8ep8"."""
    parts = [
        f"{pool}{row.get(f'{pool}_num_workers') or 1}xtp{row[f'{pool}_tp']}ep{row.get(f'{pool}_ep') or 1}"
        for pool in ("prefill", "decode")
        if row.get(f"{pool}_tp") and (is_split or not row.get("tp"))
    ]
    if row.get("dp_attention") or row.get("decode_dp_attention"):
        parts.append("dp-attention")
    return "+".join(parts) or None
