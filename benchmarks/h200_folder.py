"""Makes results/h200: the trials and the stages of load that were measured on one H200, as one target.

python -m benchmarks.h200_folder results/h200
"""

import shutil
import sys
from pathlib import Path

from benchmarks.load_data import REFERENCE, h200
from helmeff_ray.store.manifest import StageRecord
from helmeff_ray.store.run import Run
from helmeff_ray.store.stages import write_stage

STAGE_SECONDS = 20


def record_of(name):
    if name.startswith("poisson"):
        return StageRecord(arrivals="poisson", rate=float(name.partition("-")[2]), seconds=STAGE_SECONDS)
    if name.startswith("trace"):
        return StageRecord(arrivals="trace", purpose="check", seconds=STAGE_SECONDS)
    return StageRecord(arrivals="trace", purpose="probe")


def main(out):
    source = REFERENCE / "h200/vllm_llama8b"
    (out / "trials").mkdir(parents=True)
    for part in (source / "trials").iterdir():
        shutil.copyfile(part, out / "trials" / part.name)
    manifest = Run.open(source).manifest
    ((name, target),) = manifest.targets.items()
    stages, target.limits = h200(step_times=True)
    for stage, rows in stages.items():
        if stage != "warmup":
            record = target.stages[stage] = record_of(stage)
            kept = rows if record.purpose == "probe" else rows.drop_columns("token_times_s")
            write_stage(out, name, stage, record, [kept])
    manifest.write(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
