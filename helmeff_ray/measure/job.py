"""What the driver needs of any target's job."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from helmeff_ray.measure.budget import Allowance
from helmeff_ray.measure.recorder import Recorder
from helmeff_ray.measure.sampling.rounds import Policy, Standing
from helmeff_ray.store.manifest import TargetState
from helmeff_ray.targets.cells import Cell


class Ending(NamedTuple):
    state: TargetState
    error: str | None = None


class Job(ABC):
    def __init__(self, recorder: Recorder, allowance: Allowance) -> None:
        self._recorder, self._allowance = recorder, allowance
        self.target, self.record = recorder.target, recorder.record
        self._secrets = recorder.secrets
        self.sampling: Policy = recorder.sampling

    @abstractmethod
    async def _work(self) -> Ending: ...

    @property
    def finished(self) -> bool:
        """Whether a resume has nothing left to do."""
        return bool(self.target.cells) and self.sampling.finished

    def progress(self) -> Standing:
        """A job that makes no trials overrides this, and leaves the record's counts alone."""
        standing, record = self.sampling.progress(), self.record
        record.trials_done = standing.done
        record.trials_planned = standing.done if record.state == "done" else standing.total
        return standing

    async def run(self) -> None:
        self.end(await self._work())

    def end(self, ending: Ending) -> None:
        has_result = any(self.sampling.history.repeats.values()) or self.record.stages or self.record.scores
        if ending.state == "done" and not has_result:
            cause = self.sampling.shortfall or next(iter(self.record.skipped_cells), "no request succeeded")
            ending = Ending("failed", f"it has no result: {cause}")
        self.record.state, self.record.error = ending.state, ending.error and self._secrets.out_of(ending.error)
        self.record.shortfall = self.sampling.shortfall

    def _drop(self, cell: Cell, reason: str) -> None:
        self.sampling.drop(cell)
        listed = self.record.skipped_cells.setdefault(self._secrets.out_of(reason), [])
        if str(cell) not in listed:
            listed.append(str(cell))
