"""What a probe found out, as a row."""

import math
from pathlib import Path
from typing import Any

from helmeff_ray.serving.calibration.cache import calibration_of
from helmeff_ray.serving.calibration.calibrate import Calibration
from helmeff_ray.serving.server import Bounds, Delay, StepTime
from helmeff_ray.store.manifest import TargetRecord

_LIMIT_NAMES = {"max_sequences": "sequences", "kv_cache_tokens": "tokens of KV cache"}


def probe_row(run_dir: Path, name: str, record: TargetRecord) -> tuple[dict[str, Any], list[str]]:
    """The row that `+sweep=serving` prints, and warnings. Where the model does not hold, it has no constants."""
    calibration = calibration_of(run_dir, name, record)
    server = calibration.server if calibration.is_valid else None
    # A probe that has not passed its check has no verdict yet.
    is_unchecked = calibration.is_valid and calibration.check_error is None
    row: dict[str, Any] = {"target": name, "holds": None if is_unchecked else calibration.is_valid}
    row |= {"check_error": calibration.check_error, "fit_error": calibration.fit_error}
    for limit in Bounds._fields:
        value = getattr(server.bounds, limit) if server else math.inf
        row[limit] = int(value) if math.isfinite(value) else None
        row[f"{limit}_source"] = calibration.sources[limit] if server else None
    row |= {key: getattr(server.step, key) if server else None for key in StepTime._fields}
    row |= {f"delay_{key}": getattr(server.delay, key) if server else None for key in Delay._fields}
    row["problem"] = calibration.problem
    warnings = [*calibration.notes, *assumed_limits(calibration), *_unknown_limits(calibration)]
    warnings += ["the probe has no usable check yet; the same command plays it"] * is_unchecked
    return row, warnings + [f"nothing can be simulated: {calibration.problem}"] * (not calibration.is_valid)


def _unknown_limits(calibration: Calibration) -> list[str]:
    reached = {"max_sequences": calibration.reach.sequences, "kv_cache_tokens": calibration.reach.kv_tokens}
    return [
        f"it met no limit at {reached[limit]:,} {words} and states none; answers that need more are flagged, "
        f"unless load.{limit} gives it"
        for limit, words in _LIMIT_NAMES.items()
        if calibration.is_valid and calibration.sources[limit] == "not reached"
    ]


def assumed_limits(calibration: Calibration) -> list[str]:
    if not calibration.is_valid or calibration.server is None or calibration.sources["step_tokens"] != "assumed":
        return []
    return [f"its stages do not show its most tokens a step, so {calibration.server.bounds.step_tokens:,} is assumed"]
