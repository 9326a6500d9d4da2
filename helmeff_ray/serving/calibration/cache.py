"""serving.json in a run folder: calibrations, kept since a fit takes seconds. It may be deleted at any time."""

import contextlib
import functools
import hashlib
import json
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter

from helmeff_ray.errors import InputError
from helmeff_ray.serving.calibration.calibrate import Calibration, calibrate
from helmeff_ray.store.files import write_atomically
from helmeff_ray.store.manifest import TargetRecord
from helmeff_ray.store.stages import read_stage

FILE = "serving.json"
# By target: what it was made from, and the calibration. A limit that was not reached is infinite.
_KEPT = TypeAdapter(dict[str, tuple[str, Calibration]], config=ConfigDict(ser_json_inf_nan="strings"))


def calibration_of(run_dir: Path, name: str, record: TargetRecord) -> Calibration:
    source = _fingerprint(record)
    kept_source, calibration = _read(run_dir).get(name, (None, None))
    if calibration is None or kept_source != source:
        calibration = calibrate(record, lambda stage: read_stage(run_dir, record.stages[stage]))
        # A read-only folder is fitted anew each time.
        with contextlib.suppress(OSError, InputError):
            write_atomically(run_dir / FILE, _KEPT.dump_json(_read(run_dir) | {name: (source, calibration)}, indent=1))
    return calibration


def _read(run_dir: Path) -> dict[str, tuple[str, Calibration]]:
    try:
        return _KEPT.validate_json((run_dir / FILE).read_bytes())
    except (OSError, ValueError):
        return {}


def _fingerprint(record: TargetRecord) -> str:
    stages = record.model_dump(include={"stages", "limits"})
    return hashlib.sha256(json.dumps([_code(), stages], sort_keys=True).encode()).hexdigest()


@functools.cache
def _code() -> str:
    """So that no calibration outlives the simulator that it was fitted with."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
