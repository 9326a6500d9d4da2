"""How long a target's cells should take, before it has run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import numpy as np

from helmeff_ray.analysis.estimates.physical import Deployment, runtime_s, typical_stack
from helmeff_ray.analysis.estimates.stacks import CalibratedStack, Stored, calibrate, loop_name, stored_targets
from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.analysis.models.cost_model import NoAnswer
from helmeff_ray.errors import InputError
from helmeff_ray.sweep.gpus import Gpu, is_of_type
from helmeff_ray.sweep.memory import known_footprint
from helmeff_ray.sweep.target import Target


class Basis(StrEnum):
    EARLIER_RUN = "earlier run"
    CALIBRATION = "calibrated estimate"
    STAGES = "length of its stages"
    DATASHEET = "datasheet roofline"


@dataclass(frozen=True)
class Duration:
    # Of one trial in every cell.
    seconds: float
    basis: Basis


class DurationEstimator:
    """From an earlier run of the same set-up; else from a calibration on its stack; else from the GPU's datasheet."""

    def __init__(self, run_dirs: Sequence[Path]) -> None:
        self.stored = stored_targets(run_dirs)
        self._calibrations: dict[str, CalibratedStack | None] = {}
        # By target, why the runs could not time it.
        self.notes: dict[str, str] = {}

    def duration(self, target: Target, gpu: Gpu | None) -> Duration | None:
        if not (target.runs_engine and target.cells):
            return None
        for earlier in self._on_its_gpu(target):
            if (seconds := _from_earlier(earlier, target)) is not None:
                return Duration(seconds, Basis.EARLIER_RUN)
        if target.architecture is None:
            return None
        if calibrated := self._calibrated(target):
            stack, basis = calibrated.calibration.stack, Basis.CALIBRATION
            dtype = target.dtype_on(on_gpu=calibrated.example.gpus != 0)
        elif gpu:
            dtype, basis = target.dtype, Basis.DATASHEET
            stack = typical_stack(gpu, dtype, graphs=bool(target.replays_on_a_gpu))
        else:
            return None
        sizes = Deployment(target.architecture, target.tp, dtype, target.anatomy).sizes
        if stored := known_footprint(replace(target, dtype=dtype)):
            plain_bytes = stored.anatomy.parameters * sizes.value_bytes
            sizes = sizes._replace(weight_share=stored.all_weight_bytes / plain_bytes)
        prompt, output, sequences = (
            _of_cells(target, name) for name in ("prompt_tokens", "output_tokens", "sequences")
        )
        return Duration(float(runtime_s(stack, sizes, prompt, output, sequences).sum()), basis)

    def _on_its_gpu(self, target: Target) -> list[Stored]:
        """Those of other GPUs serve only where there are no others."""
        own = [one for one in self.stored if is_of_type(one.model.device or "", target.accelerator or "")]
        return own or self.stored

    def _calibrated(self, target: Target) -> CalibratedStack | None:
        if not self.stored:
            return None
        on_its_gpu = self._on_its_gpu(target)
        alike = [one for one in on_its_gpu if one.set_up.planned_here(target).stack() == one.set_up.stack()]
        key = json.dumps([[str(one.run_dir), one.model.target] for one in alike])
        if key not in self._calibrations:
            try:
                self._calibrations[key] = calibrate(alike)
            except InputError:
                self._calibrations[key] = None
        if self._calibrations[key] is None:
            replays = target.replays_on_a_gpu
            stack = target.backend if replays is None else f"{target.backend} ({loop_name(replays)})"
            self.notes[target.name] = f"timed from the datasheet, as --from cannot calibrate {stack} with its settings"
        return self._calibrations[key]


def _of_cells(target: Target, name: str) -> Floats:
    return np.array([getattr(cell, name) for cell in target.cells], float)


def _from_earlier(earlier: Stored, target: Target) -> float | None:
    model, set_up = earlier.model, earlier.set_up
    # Without an architecture, only the name says that it is the same model.
    is_known_model = model.architecture is not None or model.target == target.name
    if not (is_known_model and set_up.takes_as_long_as(set_up.planned_here(target))):
        return None
    seconds = 0.0
    for cell in target.cells:
        prompt, output = np.array([cell.prompt_tokens]), np.array([cell.output_tokens])
        try:
            seconds += model.predict(prompt, output, cell.batch_size, cell.completions).runtime_s.item()
        except NoAnswer:
            return None
    return seconds / model.scale
