"""The grid on one endpoint or server, from its first request to its last, within its money."""

import asyncio
import logging
from dataclasses import replace

from helmeff_ray import units
from helmeff_ray.backends.api.attempt import Attempt
from helmeff_ray.config.schema import Config
from helmeff_ray.runner.budget import Allowance
from helmeff_ray.runner.executor import Executor, Process, WorkerLost
from helmeff_ray.runner.group import gather
from helmeff_ray.runner.hosts import EndpointHost
from helmeff_ray.runner.job import Ending
from helmeff_ray.runner.pacing import Pacing
from helmeff_ray.runner.patience import GiveUp, Patience
from helmeff_ray.runner.recorder import Recorder
from helmeff_ray.runner.service_job import Access, ServiceJob, key_advice
from helmeff_ray.sampling.policies import policy_for
from helmeff_ray.sweep.cells import Cell, Trial
from helmeff_ray.sweep.expand import with_least_output
from helmeff_ray.sweep.measurement import Measurement, Status
from helmeff_ray.sweep.prompts import PromptText

log = logging.getLogger(__name__)

_WAIT_WORTH_A_WORD_S = 10
# The worker keeps the request's own time limit. This much later, the worker itself is taken to hang.
_WORKER_GRACE_S = 60


class EndpointJob(ServiceJob):
    def __init__(
        self, recorder: Recorder, allowance: Allowance, executor: Executor, config: Config, text: PromptText
    ) -> None:
        super().__init__(recorder, allowance, executor, config, text)
        endpoint = self.target.served.endpoint if self.target.served else self.target.endpoint
        assert endpoint is not None
        self._endpoint = endpoint
        self._pacing = Pacing(endpoint.requests_per_minute, config.sampling.spread_hours)
        # What the server has been seen to bill beyond a request's lengths.
        self._surcharge_usd = 0.0
        self._dropped: set[Cell] = set()

    async def _use(self, access: Access) -> Ending:
        self._patience = Patience(key_advice(access))
        # Whether the server has counted a prompt of this worker's.
        self._is_calibrated = False
        process = await self._started_client(EndpointHost, access)
        try:
            await self._measure(process)
        except GiveUp as error:
            return Ending("failed", str(error))
        finally:
            process.kill()
        has_no_result = not self.sampling.history.latest_s or self._dropped >= set(self.target.cells)
        if self._patience.last_error and has_no_result:
            return Ending("failed", self._patience.last_error)
        return Ending("done")

    async def _measure(self, process: Process) -> None:
        while not self.sampling.finished:
            self.sampling.restart()
            while cell := self.sampling.peek():
                most_usd = self._endpoint.most_usd(cell, self._is_calibrated) + self._surcharge_usd
                if not self._allowance.permits(self.sampling, cell, most_usd * cell.concurrency):
                    return
                await self._await_turn()
                self._allowance.charge(cell.concurrency, most_usd * cell.concurrency)
                attempts = await self._send(process, self.sampling.take(), most_usd)
                self._react(cell, attempts)

    async def _await_turn(self) -> None:
        wait_s = self._pacing.wait_s(self.sampling.progress() if self._pacing.is_spread else None)
        if wait_s > _WAIT_WORTH_A_WORD_S:
            log.info("%s: the next request is in %s.", self.target.name, units.duration(wait_s))
        await asyncio.sleep(wait_s)

    async def _send(self, process: Process, first: Trial, most_usd: float) -> list[Attempt]:
        cell = first.cell
        trials = [replace(first, serial=first.serial + index) for index in range(cell.concurrency)]
        self.sampling.history.attempts += cell.concurrency - 1
        self._pacing.sending(cell.concurrency)
        limit_s = self._endpoint.longest_request_s(cell.output_tokens * cell.completions) + _WORKER_GRACE_S
        try:
            (attempts,) = await gather([process.call("measure", cell)], limit_s)
        except (WorkerLost, asyncio.CancelledError) as error:
            status = error.status if isinstance(error, WorkerLost) else Status.INTERRUPTED
            for trial in trials:
                self._recorder.trial(trial, Measurement(status, str(error) or None, burst=first.serial))
            raise
        for trial, attempt in zip(trials, attempts, strict=True):
            self._is_calibrated |= bool(attempt.measured.prompt_tokens)
            usd = self._endpoint.billed_usd(attempt.measured, attempt.sent, cell.completions)
            self._recorder.trial(trial, replace(attempt.measured, cost_usd=usd, burst=first.serial))
            if usd is not None:  # Otherwise the budget keeps the most that it could be.
                self._settle(usd, most_usd)
        return attempts

    def _settle(self, usd: float, most_usd: float) -> None:
        self._allowance.charge(0, usd - most_usd)
        if usd > most_usd:
            self._surcharge_usd += usd - most_usd
            self.record.warn("a request cost more than its lengths allow; the server adds tokens of its own")

    def _react(self, cell: Cell, attempts: list[Attempt]) -> None:
        following = self._patience.after(cell, attempts)
        self._pacing.pause(following.pause_s)
        first = attempts[0]
        if following.drop_reason:
            self._dropped.add(cell)
            self._drop(cell, following.drop_reason)
        elif first.least_output_tokens and self.target.served:
            raise GiveUp(f"{first.measured.error}; set model.{self.target.model}.min_output_tokens")
        elif first.least_output_tokens:
            self._measure_at_least(first.least_output_tokens)
        elif first.adapted and not any(attempt.measured.ok for attempt in attempts):
            self.record.warn(first.adapted)
            self.sampling.repeat_last()

    def _measure_at_least(self, output_tokens: int) -> None:
        """The grid changes, so sampling begins again from what is known."""
        for reason in self.target.skipped:
            self.record.skipped_cells.pop(reason, None)
        self.target = with_least_output(self.target, output_tokens)
        if self.target.error:
            raise GiveUp(f"it takes no output cap below {output_tokens}, and then {self.target.error}")
        self.record.least_output_tokens = output_tokens
        self.record.note_skipped(self.target)
        self.sampling = self._recorder.sampling = policy_for(self.target, self._config, self.sampling.history)
        for cell in self._dropped:
            self.sampling.drop(cell)
        self.sampling.restart()
