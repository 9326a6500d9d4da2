"""A recorded target, served again in virtual time. It needs no worker."""

import asyncio
import random

from helmeff_ray.measure.budget import Allowance
from helmeff_ray.measure.job import Ending, Job
from helmeff_ray.measure.recorder import Recorder
from helmeff_ray.store.manifest import Load

# Nothing here waits, so it must make way for the driver, which saves rows and hears signals.
_TRIALS_PER_TURN = 200


class ReplayJob(Job):
    def __init__(self, recorder: Recorder, allowance: Allowance, seed: int) -> None:
        super().__init__(recorder, allowance)
        self._seed = seed

    async def _work(self) -> Ending:
        recording = self.target.recording
        assert recording is not None
        caveat = "; ".join(filter(None, [f"replayed from {recording.origin}, not measured", recording.caveat]))
        self._recorder.began(recording.environment, caveat, Load())
        self.record.state = "measuring"
        self.sampling.restart()
        while (cell := self.sampling.peek()) and self._allowance.permits(self.sampling, cell):
            trial = self.sampling.take()
            rng = random.Random(f"{self._seed}/{recording.origin}/{trial.serial}")
            self._recorder.trial(trial, recording.draw(cell, rng))
            if trial.serial % _TRIALS_PER_TURN == 0:
                await asyncio.sleep(0)
        return Ending("done")
