"""For a report: the measured stages."""

from helmeff_ray.errors import InputError
from helmeff_ray.reporting.load import Goal, Load
from helmeff_ray.reporting.stages import measured_stage, mixes_of
from helmeff_ray.reporting.targets import Run, ShownTarget
from helmeff_ray.serving.stage_summary import Limits
from helmeff_ray.store.stages import read_stage


def load_of(runs: list[Run], targets: list[ShownTarget]) -> Load:
    asked: dict[str, float] = next((run.manifest.config["load"] for run in runs if run.manifest.config.get("load")), {})
    goal = Goal(Limits(asked.get("first_token_s"), asked.get("token_s")), 95)
    stages, notes = [], list[tuple[str, str | None]]()
    for target in targets:
        for name, record in target.record.stages.items():
            if record.purpose != "probe":
                try:
                    stages.append(measured_stage(target, name, read_stage(target.run.folder, record), goal.limits))
                except InputError as error:
                    notes.append((target.name, f"the stage {name} is left out. {error}"))
    return Load(goal, False, mixes_of(stages, None), notes=notes)
