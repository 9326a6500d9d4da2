"""An engine's target from placement to its last trial, through whatever fails on the way."""

import logging
import time
from collections import Counter, deque
from dataclasses import replace
from typing import NamedTuple

from helmeff_ray.backends.reports import Batch
from helmeff_ray.config.schema import Cluster
from helmeff_ray.measure.budget import Allowance
from helmeff_ray.measure.executor import Executor, Placement, Unplaceable, WorkerLost
from helmeff_ray.measure.group import Calls, LoadFailed, WorkerGroup
from helmeff_ray.measure.job import Ending, Job
from helmeff_ray.measure.recorder import Recorder
from helmeff_ray.targets.cells import Cell, Trial
from helmeff_ray.targets.measurement import Measurement, Status
from helmeff_ray.targets.prompts import PromptText

log = logging.getLogger(__name__)

# Short trials are batched into calls of about this length, which is also the most that a crash can lose.
_CALL_S = 0.25
_MOST_TRIALS_PER_CALL = 500
# With the next call already queued in the worker, the device never waits for the driver.
_CALLS_IN_FLIGHT = 2
# A single failure may not be the fault of the cell.
_FAULTS_OF_A_BAD_CELL = 2


class _CannotReplay(Exception):
    pass


class _Submitted(NamedTuple):
    trials: list[Trial]
    calls: Calls


class EngineJob(Job):
    def __init__(
        self, recorder: Recorder, allowance: Allowance, executor: Executor, cluster: Cluster, text: PromptText
    ) -> None:
        super().__init__(recorder, allowance)
        self._executor, self._cluster, self._text = executor, cluster, text
        self._faults = Counter[Cell]()
        self._given_up: list[str] = []

    async def _work(self) -> Ending:
        restarts = 0
        while not self.sampling.finished:
            try:
                await self._place_and_measure()
            except Unplaceable as error:
                return Ending("unplaced", str(error))
            except _CannotReplay as error:
                self._fall_back(self._secrets.out_of(str(error)))
            except LoadFailed as error:
                return Ending("failed", f"could not load: {error}")
            except WorkerLost as error:
                if restarts == self._cluster.max_restarts:
                    return Ending("failed", f"gave up after {restarts} restarts: {error}")
                restarts += 1
                reason = self._secrets.out_of(str(error))
                log.warning("%s: %s. Restart %d of %d.", self.target.name, reason, restarts, self._cluster.max_restarts)
        if self._given_up:
            return Ending("failed", self._given_up[0])
        if not any(self.sampling.history.repeats.values()) and not self.sampling.shortfall:
            return Ending("failed", "it ran out of memory in every cell")
        return Ending("done")

    def _fall_back(self, reason: str) -> None:
        """The next worker is a fresh one, since a failed recording may have left the device unusable."""
        self.record.graph_failure = reason
        self.target = replace(self.target, graph_failure=reason)
        self.record.warn(f"it runs eagerly, since it cannot be replayed as CUDA graphs ({reason})")

    async def _place_and_measure(self) -> None:
        self.record.state = "waiting"
        async with self._executor.place(self.target) as placement:
            self.record.state = "loading"
            group = WorkerGroup(placement.ranks)
            await self._load(group, placement)
            self.record.state = "measuring"
            if await self._measure(group):
                self._recorder.closed(await group.close())

    async def _load(self, group: WorkerGroup, placement: Placement) -> None:
        began = time.monotonic()
        try:
            ranks = await group.load(self._secrets.revealed_in(self.target), self._text, self._cluster.load_timeout_s)
        except WorkerLost as lost:
            if lost.status is Status.CRASHED:
                raise
            advice = "; see cluster.load_timeout_s" if lost.status is Status.TIMEOUT else ""
            raise LoadFailed(f"{lost}{advice}") from lost
        if len({name for rank in ranks for name in rank.machine.gpu_types}) > 1:
            raise LoadFailed("its GPUs are of different types; hide some with CUDA_VISIBLE_DEVICES")
        self.sampling.replays = ranks[0].replays
        if ranks[0].replays:
            await self._prove_replay(group)
        self._recorder.loaded(ranks, placement, time.monotonic() - began)

    async def _prove_replay(self, group: WorkerGroup) -> None:
        replayed_before = self.record.cuda_graphs
        try:
            problem = await group.replay_problem(self._cluster.trial_timeout_s)
        except WorkerLost as lost:
            if replayed_before:
                raise  # The failure was not caused by recording CUDA graphs.
            problem = str(lost)  # A collective that cannot be recorded hangs or aborts.
        if problem and (replayed_before or self.target.graph_failure):
            raise LoadFailed(f"its replay fails ({problem}), and it cannot go on eagerly in this run_dir")
        if problem:
            raise _CannotReplay(problem)

    async def _measure(self, group: WorkerGroup) -> bool:
        """Run trials until none is left (True), or until the engine must be loaded again (False)."""
        self.sampling.restart()
        in_flight: deque[_Submitted] = deque()
        while True:
            while len(in_flight) < _CALLS_IN_FLIGHT and (trials := self._next_trials()):
                in_flight.append(_Submitted(trials, group.submit(trials)))
            if not in_flight:
                return True
            submitted = in_flight.popleft()
            batch = await self._collect(group, submitted)
            for trial, measured in zip(submitted.trials, batch.rows, strict=False):
                self._recorder.trial(trial, measured)
                if not measured.ok:
                    self._note_failure(trial.cell, measured)
            if not batch.usable:
                last = batch.rows[-1]
                if last.status is Status.OUT_OF_MEMORY:
                    return False  # Not a restart: dropping the cell was progress.
                raise WorkerLost(last.status, last.error or "")

    async def _collect(self, group: WorkerGroup, submitted: _Submitted) -> Batch:
        try:
            return await group.collect(submitted.calls, self._cluster.trial_timeout_s + _CALL_S)
        except WorkerLost as lost:
            status, error = lost.status, str(lost)
        if others := len(submitted.trials) - 1:
            error += f", in this trial or the {others} after it"
            if status is Status.OUT_OF_MEMORY:
                status = Status.CRASHED  # It is not known which cell to drop.
        return Batch([Measurement(status, error)], usable=False)

    def _next_trials(self) -> list[Trial]:
        trials: list[Trial] = []
        seconds = 0.0
        while len(trials) < _MOST_TRIALS_PER_CALL and (cell := self.sampling.peek()):
            seconds += self.sampling.history.latest_s.get(cell, float("inf"))
            if (trials and seconds > _CALL_S) or not self._allowance.permits(self.sampling, cell):
                break
            trials.append(self.sampling.take())
        return trials

    def _note_failure(self, cell: Cell, measured: Measurement) -> None:
        if measured.status is Status.OUT_OF_MEMORY:
            self._drop(cell, "out of memory")
        elif measured.status is not Status.CRASHED:  # A lost process or node says nothing about the cell.
            self._faults[cell] += 1
            if self._faults[cell] == _FAULTS_OF_A_BAD_CELL:
                self._given_up.append(f"cell {cell} failed twice: {measured.error}")
                self._drop(cell, "failed twice")
