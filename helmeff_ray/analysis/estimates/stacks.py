"""Choose the measured targets that an estimate is calibrated on. They must all be of one stack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from helmeff_ray.analysis.estimates.calibration import CALIBRATION_COLUMNS, Calibration, Measured, measured_targets
from helmeff_ray.analysis.estimates.limits import has_physical_model
from helmeff_ray.analysis.models.cost_model import CostModel
from helmeff_ray.analysis.models.model_file import load_models
from helmeff_ray.errors import InputError
from helmeff_ray.store.manifest import read_manifest
from helmeff_ray.store.set_up import SetUp, differences
from helmeff_ray.store.trials import read_trials


@dataclass(frozen=True)
class Stored:
    run_dir: Path
    model: CostModel
    set_up: SetUp


@dataclass(frozen=True)
class CalibratedStack:
    calibration: Calibration
    # One of its targets.
    example: CostModel
    # Engine options in which its targets differ, though no setting that is known to change their speed does.
    differing_options: list[str]


def loop_name(cuda_graphs: bool) -> str:
    return "replayed as CUDA graphs" if cuda_graphs else "eager"


def stored_targets(run_dirs: Sequence[Path]) -> list[Stored]:
    found = []
    for run_dir in run_dirs:
        records = read_manifest(run_dir).targets
        found += [Stored(run_dir, model, SetUp.of(records[model.target])) for model in load_models(run_dir)]
    return found


def calibrate(stored: Sequence[Stored], wanted: Callable[[Stored], bool] = lambda _: True) -> CalibratedStack:
    usable = [one for one in stored if wanted(one) and one.model.kind == "idealized" and has_physical_model(one.model)]
    targets: list[Measured] = []
    used: list[Stored] = []
    for run_dir in dict.fromkeys(one.run_dir for one in usable):
        by_name = {one.model.target: one for one in usable if one.run_dir == run_dir}
        trials = read_trials(run_dir, CALIBRATION_COLUMNS)
        for target in measured_targets([one.model for one in by_name.values()], trials):
            targets.append(target)
            used.append(by_name[target.name])
    _require_one_stack(used)
    calibration = Calibration(targets, used[0].model.device if used else None)
    options = [one.set_up.asked.get("engine") or {} for one in used]
    names = {name for own in options for name in own} - {"cuda_graphs"}
    differing = sorted(name for name in names if any(own.get(name) != options[0].get(name) for own in options))
    return CalibratedStack(calibration, used[0].model, differing)


def _require_one_stack(targets: list[Stored]) -> None:
    distinct: list[Stored] = []
    for target in targets:
        if all(target.set_up.stack() != known.set_up.stack() for known in distinct):
            distinct.append(target)
    if len(distinct) < 2:
        return
    first, second, *_ = distinct
    names = "; ".join(dict.fromkeys(stack_name(one.model) for one in distinct))
    changes = "; ".join(differences(first.set_up.stack(), second.set_up.stack()))
    message = (
        f"An estimate is of one stack, and these targets mix several: {names}. "
        f"From {first.model.target} to {second.model.target}, {changes}."
    )
    if len({one.model.backend for one in distinct}) > 1:
        message += " Choose one with --backend."
    if len({one.model.cuda_graphs for one in distinct}) > 1:
        message += " Eager and replayed times are never pooled: choose with --cuda-graphs or --no-cuda-graphs."
    raise InputError(message)


def stack_name(model: CostModel) -> str:
    name = f"{model.backend} on {model.device or 'an unnamed device'}"
    return f"{name}, {loop_name(True)}" if model.cuda_graphs else name
