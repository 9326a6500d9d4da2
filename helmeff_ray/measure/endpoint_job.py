"""The grid on one endpoint or server, from its first request to its last, within its budget."""

import asyncio
import logging
import time
from functools import partial

from helmeff_ray import units
from helmeff_ray.client.attempt import Attempt
from helmeff_ray.config.schema import Config
from helmeff_ray.measure.budget import Allowance
from helmeff_ray.measure.executor import Executor, Process, WorkerLost
from helmeff_ray.measure.group import gather
from helmeff_ray.measure.hosts import EndpointHost
from helmeff_ray.measure.job import Ending
from helmeff_ray.measure.recorder import Recorder
from helmeff_ray.measure.sampling.policies import policy_for
from helmeff_ray.measure.service_job import Access, ServiceJob, key_advice
from helmeff_ray.measure.session import GiveUp, RetryPolicy, Session
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.expand import with_least_output
from helmeff_ray.targets.measurement import Measurement, Status
from helmeff_ray.targets.prompts import PromptText

log = logging.getLogger(__name__)

_LONGEST_SILENT_WAIT_S = 10
# With sampling.spread_hours, the requests come in this many rounds.
_SPREAD_ROUNDS = 8
# The worker enforces the request's time limit. If it has not answered this much later, the worker itself hangs.
_WORKER_GRACE_S = 60


class EndpointJob(ServiceJob):
    def __init__(
        self, recorder: Recorder, allowance: Allowance, executor: Executor, config: Config, text: PromptText
    ) -> None:
        super().__init__(recorder, allowance, executor, config, text)
        endpoint = self.target.served.endpoint if self.target.served else self.target.endpoint
        assert endpoint is not None
        self._endpoint = endpoint
        self._session = Session(allowance, endpoint.requests_per_minute)
        # When the first spread round began, counted as if the run had never been interrupted.
        self._spread_origin: float | None = None
        self._dropped: set[Cell] = set()

    async def _use(self, access: Access) -> Ending:
        self._retry_policy = RetryPolicy(key_advice(access))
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
        if self._retry_policy.last_error and has_no_result:
            return Ending("failed", self._retry_policy.last_error)
        return Ending("done")

    async def _measure(self, process: Process) -> None:
        while not self.sampling.finished:
            self.sampling.restart()
            while cell := self.sampling.peek():
                most_usd = self._endpoint.most_usd(cell, self._is_calibrated)
                if not self._allowance.permits(self.sampling, cell, most_usd + self._session.surcharge_usd):
                    return
                self._pause_until_next_round()
                if (wait_s := self._session.wait_s) > _LONGEST_SILENT_WAIT_S:
                    log.info("%s: the next request is in %s.", self.target.name, units.duration(wait_s))
                self._react(cell, await self._session.send(most_usd, partial(self._next_trial, process)))

    def _pause_until_next_round(self) -> None:
        if round_s := 3600 * self._config.sampling.spread_hours / (_SPREAD_ROUNDS - 1):
            done, total, _ = self.sampling.progress()
            offset_s = round_s * min(_SPREAD_ROUNDS * done // max(total, 1), _SPREAD_ROUNDS - 1)
            if self._spread_origin is None:
                self._spread_origin = time.monotonic() - offset_s
            self._session.pause(self._spread_origin + offset_s - time.monotonic())

    async def _next_trial(self, process: Process) -> Attempt:
        trial = self.sampling.take()
        limit_s = self._endpoint.longest_request_s(trial.cell.output_tokens * trial.cell.completions) + _WORKER_GRACE_S
        try:
            attempt: Attempt = (await gather([process.call("measure", trial.cell)], limit_s))[0]
        except (WorkerLost, asyncio.CancelledError) as error:
            status = error.status if isinstance(error, WorkerLost) else Status.INTERRUPTED
            self._recorder.trial(trial, Measurement(status, str(error) or None))
            raise
        self._is_calibrated |= bool(attempt.measured.prompt_tokens)
        self._recorder.trial(trial, attempt.measured)
        return attempt

    def _react(self, cell: Cell, attempt: Attempt) -> None:
        if self._session.surcharge_usd:
            self.record.warn("a request cost more than its lengths allow; the server adds tokens of its own")
        following = self._retry_policy.after(cell, attempt)
        self._session.pause(following.pause_s)
        if following.drop_reason:
            self._dropped.add(cell)
            self._drop(cell, following.drop_reason)
        elif attempt.least_output_tokens and self.target.served:
            raise GiveUp(f"{attempt.measured.error}; set model.{self.target.model}.min_output_tokens")
        elif attempt.least_output_tokens:
            self._measure_at_least(attempt.least_output_tokens)
        elif attempt.adapted:
            self.record.warn(attempt.adapted)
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
