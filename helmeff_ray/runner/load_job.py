"""One target's stages of load, or those of its probe. A stage is stored whole, and never played twice."""

import asyncio
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.config.load_test import MAX_CLIENTS
from helmeff_ray.config.schema import Config
from helmeff_ray.errors import Stopped
from helmeff_ray.runner.budget import Allowance
from helmeff_ray.runner.executor import Executor, WorkerLost
from helmeff_ray.runner.group import gather
from helmeff_ray.runner.job import Ending
from helmeff_ray.runner.load_clients import Clients, OutOfBudget, Played
from helmeff_ray.runner.load_host import LoadHost
from helmeff_ray.runner.patience import GiveUp
from helmeff_ray.runner.recorder import Recorder
from helmeff_ray.runner.service_job import Access, ServiceJob, key_advice
from helmeff_ray.sampling.rounds import Standing
from helmeff_ray.serving import probe
from helmeff_ray.serving.stage_checks import departures, is_client_limited
from helmeff_ray.serving.stage_summary import Limits, Requests, summarize
from helmeff_ray.store.manifest import ServerLimits, StageRecord
from helmeff_ray.store.stages import read_stage, write_stage
from helmeff_ray.sweep.measurement import Status
from helmeff_ray.sweep.prompts import PromptText
from helmeff_ray.sweep.stages import identity_of, stages_of
from helmeff_ray.sweep.traffic import Stage, Traffic

# What one client keeps up with easily: this many events of a stream a second, of which a request is worth this many.
_EVENTS_PER_S, _EVENTS_A_REQUEST = 12_000, 12
_USERS_A_CLIENT = 256
_ANSWER_TIMEOUT_S = 120
# A KV cache takes the memory that is free when its server starts, which varies a little.
_LIMIT_TOLERANCE = 0.05
_SPENT = "its share of the budget is spent"


class LoadJob(ServiceJob):
    def __init__(
        self,
        source: Traffic | None,
        turns: Mapping[str, asyncio.Lock],
        recorder: Recorder,
        allowance: Allowance,
        executor: Executor,
        config: Config,
        text: PromptText,
    ) -> None:
        """`source` gives the lengths; None for a probe. `turns` has a lock for each host, which all jobs share."""
        super().__init__(recorder, allowance, executor, config, text)
        assert config.load is not None
        self._load, self._source, self._turns = config.load, source, turns
        self._context_tokens = self.target.context_tokens
        self._requests_before = self._requests_now = self._requests_expected = 0
        # The stages that were played in this start, whether or not the budget cut them short.
        self._played: set[str] = set()
        stated = {name: getattr(self._load, name) for name in ServerLimits.model_fields}
        self._stated_limits = {name: value for name, value in stated.items() if value}
        self._note_limits(self._stated_limits)

    @property
    def finished(self) -> bool:
        return not self.target.error and self._next_stage() is None

    def progress(self) -> Standing:
        done = self._requests_before + self._requests_now
        return Standing(done, max(done, self._requests_before + self._requests_expected))

    def _rows_of(self, name: str) -> pa.Table:
        return read_stage(self._writer.run_dir, self.record.stages[name])

    def _next_stage(self) -> Stage | None:
        if self._source is None:
            return probe.next_stage(self.record, self._rows_of, self._context_tokens, self._config.seed)
        return next(self._missing_stages(self._source), None)

    def _missing_stages(self, source: Traffic) -> Iterator[Stage]:
        """Once a stage is overloaded, a heavier one of its kind would show nothing more."""
        lightest_overload: dict[str, float] = {}
        for asked in stages_of(self._load, source, self._config.seed):
            stage, weight = self._named_apart(asked), asked.concurrency or asked.rate or 0
            stored = self.record.stages.get(stage.name)
            if stored and (not stored.cut_short or stage.name in self._played):
                if summarize(Requests.of(self._rows_of(stage.name)), Limits(), stored.is_open_loop)["overloaded"]:
                    lightest_overload[stage.arrivals] = min(weight, lightest_overload.get(stage.arrivals, weight))
            elif weight < lightest_overload.get(stage.arrivals, math.inf):
                yield stage
            else:
                self.record.warn(f"the stage {stage.name} was left out, since a lighter one was overloaded")

    def _named_apart(self, stage: Stage) -> Stage:
        """Another workload or duration at the same rate is another stage."""
        stages, identity = self.record.stages, identity_of(stage)
        names = (stage.name if number == 1 else f"{stage.name}#{number}" for number in itertools.count(1))
        return replace(stage, name=next(name for name in names if name not in stages or stages[name].asked == identity))

    async def _work(self) -> Ending:
        """Two targets on one host may be one server, and would each measure the other's load too."""
        if self.target.endpoint is None:
            return await super()._work()
        async with self._turns[self.target.endpoint.host]:
            return await super()._work()

    async def _use(self, access: Access) -> Ending:
        endpoint = access.target.endpoint
        assert endpoint is not None
        # Prompts are made of common words, which need no tokenizer.
        access = replace(access, target=replace(access.target, tokenizer=None))
        clients = Clients(
            partial(self._started_client, LoadHost, access), endpoint, self._allowance, key_advice(access)
        )
        self._context_tokens = access.context_tokens
        try:
            await clients.grow_to(1)
            await self._ask_about_server(clients, access)
            return await self._play_all(clients, access)
        except GiveUp as error:
            return Ending("failed", str(error))
        except OutOfBudget:
            self.sampling.stop(_SPENT)
            return Ending("done") if self.record.stages else Ending("failed", f"{_SPENT}, before its first stage")
        finally:
            self.record.warn(*clients.warnings)
            clients.kill()

    async def _ask_about_server(self, clients: Clients, access: Access) -> None:
        first, endpoint = clients.processes[0], self.target.endpoint
        (self._cores,) = await gather([first.call("cores")], _ANSWER_TIMEOUT_S)
        if endpoint and not endpoint.is_paid:  # A provider has no such pages.
            (stated,) = await gather([first.call("limits", access.key)], _ANSWER_TIMEOUT_S)
            self._require_same_server(stated)
            self._note_limits(stated)
            self._context_tokens = min(filter(None, [self._context_tokens, stated.get("context_tokens")]), default=None)
        self._note_limits(self._stated_limits)

    def _require_same_server(self, stated: dict[str, int]) -> None:
        """The stages of a server that was started again with other limits would be calibrated as one server's."""
        if not self.record.stages:
            return
        for name, before in self.record.limits.model_dump(exclude_none=True).items():
            now = stated.get(name, before)
            if name not in self._stated_limits and not math.isclose(now, before, rel_tol=_LIMIT_TOLERANCE):
                raise GiveUp(
                    f"its server's {name} was {before:,} in the stored stages, and is now {now:,}. "
                    "Start it as it was, or give another run_dir"
                )

    async def _play_all(self, clients: Clients, access: Access) -> Ending:
        # Reading earlier stages takes a while, in which other targets' clients must still be served.
        while stage := await asyncio.to_thread(self._next_stage):
            if self._allowance.minutes and self._seconds_played() + stage.seconds > 60 * self._allowance.minutes:
                self.sampling.stop(f"budget.minutes leaves no room for the stage {stage.name}")
                break
            earlier = self.record.stages.get(stage.name)
            if earlier and not clients.can_afford_more(stage, earlier.requests):
                raise OutOfBudget
            try:
                played, count = await self._play(clients, stage)
                if pc.any(pc.not_equal(played.rows["status"], Status.OK.value)).as_py():
                    await access.require_alive()
            except (WorkerLost, asyncio.CancelledError):
                if self.record.state != "stopped":
                    self.record.warn(f"its server or a client was lost in the stage {stage.name}, which began again")
                raise
            if played.cut_short and stage.purpose != "load":
                raise OutOfBudget
            self._store(stage, played, count)
            if played.cut_short:
                raise OutOfBudget
            if Status.REFUSED.value in played.rows["status"].unique().to_pylist():
                return Ending("failed", f"it refused requests in the stage {stage.name}")
        return Ending("done")

    def _seconds_played(self) -> float:
        return sum(stage.seconds or 0 for stage in self.record.stages.values())

    async def _play(self, clients: Clients, stage: Stage) -> tuple[Played, int]:
        """A stage that its clients could not keep up with is played again by more, if that costs no money."""
        most = self._load.clients or min(MAX_CLIENTS, max(1, self._cores // 2))
        count = self._load.clients or min(most, _clients_needed(stage))
        is_free = not (self.target.endpoint and self.target.endpoint.is_paid)
        self._requests_expected = 0 if stage.concurrency else len(stage.traffic)
        while True:
            await clients.grow_to(count)
            played = await clients.play(stage, count, on_rows=partial(setattr, self, "_requests_now"))
            if count >= most or not (is_free and _is_client_limited(stage, played)) or played.cut_short:
                return played, count
            count = min(most, 2 * count)

    def _store(self, stage: Stage, played: Played, clients: int) -> None:
        rows = played.rows
        seconds = rows["arrival_s"][-1].as_py() if played.cut_short else stage.seconds
        record = StageRecord(
            arrivals=stage.arrivals,
            purpose=stage.purpose,
            rate=stage.rate,
            concurrency=stage.concurrency,
            seconds=seconds,
            shared_prefix=stage.shared_prefix,
            asked=identity_of(stage),
            client_limited=_is_client_limited(stage, played),
            clients=clients,
            cut_short=played.cut_short,
            warnings=[self._secrets.out_of(warning) for warning in departures(stage, rows)],
        )
        try:
            write_stage(self._writer.run_dir, self.target.name, stage.name, record, [self._without_secrets(rows)])
            self.record.stages[stage.name] = record
            self._writer.flush()
        except OSError as error:
            raise Stopped(f"Cannot write to {self._writer.run_dir}: {error.strerror}.") from error
        self._writer.added_rows = True
        self._played.add(stage.name)
        self._requests_before += len(rows)
        self._requests_now = self._requests_expected = 0

    def _without_secrets(self, rows: pa.Table) -> pa.Table:
        errors = rows["error"].combine_chunks().dictionary_encode()
        cleaned = pa.array([self._secrets.out_of(error) for error in errors.dictionary.to_pylist()], pa.string())
        return rows.drop_columns("error").append_column("error", cleaned.take(errors.indices))


def _is_client_limited(stage: Stage, played: Played) -> bool:
    """A probe's bursts cannot leave at one instant, and need not."""
    return stage.purpose != "probe" and is_client_limited(played.rows)


def _clients_needed(stage: Stage) -> int:
    if stage.concurrency:
        return math.ceil(stage.concurrency / _USERS_A_CLIENT)
    events = (stage.rate or 0) * (_EVENTS_A_REQUEST + float(stage.traffic.output_tokens.mean()))
    return max(1, math.ceil(events / _EVENTS_PER_S))
