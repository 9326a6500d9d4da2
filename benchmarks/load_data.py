"""The measured stages that the simulator is judged on, as the product stores them."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from helmeff_ray.store.manifest import ServerLimits, StageRecord, TargetRecord
from helmeff_ray.store.stages import as_load_rows

REFERENCE = Path(os.environ.get("HELMEFF_REFERENCE", "reference"))
# The public stages' lengths are uniform from half to one and a half times the nominal.
UNIFORM_STD = 1 / 12**0.5
FLOOD_USERS = 512


def record_of(stages, limits=None):
    return TargetRecord(settings={}, stages=stages, limits=limits or ServerLimits())


def h200(step_times):
    """Each stage's rows, and the engine's limits."""
    folder = REFERENCE / "load/h200_llama8b"
    requests, steps = csv.read_csv(folder / "requests.csv"), csv.read_csv(folder / "steps.csv")
    stages = {}
    for name in dict.fromkeys(requests["stage"].to_pylist()):
        rows = requests.filter(pc.field("stage") == name)
        if step_times:
            ends = steps.filter(pc.field("stage") == name)["end_s"].to_numpy()
            rows = rows.append_column("token_times_s", pa.array(token_times(row, ends) for row in rows.to_pylist()))
        stages[name] = as_load_rows(rows, "h200", name)
    engine = json.loads((folder / "engine.json").read_text())
    limits = ServerLimits(
        step_tokens=engine["max_num_batched_tokens"],
        max_sequences=engine["max_num_seqs"],
        kv_cache_tokens=engine["kv_cache_tokens"],
    )
    return stages, limits


def token_times(row, step_ends):
    """Nothing was preempted, so a request has a token of every step from its first on."""
    first = np.abs(step_ends - row["arrival_s"] - row["first_token_s"]).argmin()
    ends = step_ends[first : first + row["output_tokens"]]
    return (ends - ends[0] + row["first_token_s"]).round(6).tolist()


def h100():
    """By shape: the stages' records, alone and flooded first, then at rising rates."""
    shapes = {}
    for row in csv.read_csv(REFERENCE / "load/inferno_llama8b_h100.csv").to_pylist():
        summary = {"requests": row["n"], "requests_per_s": row["rps"]}
        for ours, theirs in (("prompt_tokens", "prompt"), ("output_tokens", "output")):
            summary |= {ours: row[theirs], f"{ours}_std": UNIFORM_STD * row[theirs]}
        for ours, theirs in (("first_token", "ttft"), ("token", "itl")):
            summary |= {f"{ours}_{figure}_s": row[f"{theirs}_{figure}"] / 1000 for figure in ("mean", "p50", "p95")}
        users = {"synchronous": 1, "throughput": FLOOD_USERS}.get(row["kind"])
        stage = StageRecord(
            arrivals="users" if users else "constant",
            concurrency=users,
            rate=row["target_rate"],
            seconds=row["seconds"],
            summary=summary,
        )
        shapes.setdefault((row["prompt"], row["output"]), []).append(stage)
    return shapes


def overloaded_run(folder):
    """Return the run's rows, and the server limits that it states."""
    lines = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    start = min(line["queued_ts"] for line in lines)
    rows = [
        {
            "arrival_s": line["queued_ts"] - start,
            "prompt_tokens": line["input_toks"],
            "output_tokens": line["output_toks"],
            "first_token_s": line["first_token_ts"] - line["queued_ts"],
            "runtime_s": line["last_token_ts"] - line["queued_ts"],
            "status": "ok",
        }
        for line in lines
    ]
    meta = json.loads((folder / "meta.json").read_text())
    cache = meta.get("kv_cache")
    limits = ServerLimits(
        step_tokens=meta["engine_kwargs"]["max_num_batched_tokens"],
        max_sequences=meta["engine_kwargs"]["max_num_seqs"],
        kv_cache_tokens=cache["num_gpu_blocks"] * cache["block_size"] if cache else None,
    )
    return rows, limits


def cut_short(rows, finished):
    """As if the run had been stopped when so many requests had finished. Nothing later is known."""
    moment = sorted(row["arrival_s"] + row["runtime_s"] for row in rows)[finished - 1]
    known = []
    for row in rows:
        left_s = moment - row["arrival_s"]
        if row["arrival_s"] + row["runtime_s"] <= moment:
            known.append(row)
        elif left_s > 0:
            first_token_s = row["first_token_s"] if row["first_token_s"] <= left_s else None
            known.append(row | {"first_token_s": first_token_s, "runtime_s": left_s, "status": "interrupted"})
    return known


def as_rows(rows):
    return as_load_rows(pa.Table.from_pylist(rows), "target", "stage")
