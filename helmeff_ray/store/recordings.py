"""Read one target of a run folder, to replay it."""

from collections import defaultdict

import pyarrow.compute as pc

from helmeff_ray.config.schema import Model
from helmeff_ray.errors import InputError, suggest
from helmeff_ray.store.run import Run
from helmeff_ray.store.schema import TIMED_ALONE
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.recording import Recorded, Recording


def read_recording(name: str, model: Model) -> Recording:
    if model.source is None:
        raise InputError(f"A replay needs model.{name}.source=RUN, and model.{name}.target if that run has several.")
    run = Run.open(model.source)
    run_dir, records = run.folder, run.manifest.targets
    target = model.target or (next(iter(records)) if len(records) == 1 else "")
    if target not in records:
        raise InputError(f"model.{name}.target must name a target of {run_dir}. {suggest(target, records)}")
    columns = ["target", "status", "warmup", *Cell._fields, *Recorded._fields]
    cells = defaultdict(list)
    for row in run.trials(columns).filter(TIMED_ALONE & (pc.field("target") == target)).to_pylist():
        cell = Cell(**{name: row[name] for name in Cell._fields})
        cells[cell].append(Recorded(**{name: row[name] for name in Recorded._fields}))
    record = records[target]
    origin = f"{target} of {run_dir.resolve().name}"
    return Recording(origin, record.settings, record.environment or {}, record.caveat, dict(cells), model.noise)
