"""The keys of `+sweep=load` and `+sweep=serving`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from helmeff_ray.config.fields import Axis, Count, Positive, Section

MAX_RATE = 10_000
MAX_SECONDS = 6 * 3600
MAX_STAGES = 64
MAX_REQUESTS_A_STAGE = 2_000_000
MAX_CLIENTS = 64

_Limit = Annotated[int, Field(strict=True, ge=1)]


class LoadTest(Section):
    # In place of the stages below, those that calibrate the simulator.
    probe: bool = False
    workload: str | None = None
    columns: dict[str, str] = {}
    rate: Axis[Annotated[float, Field(strict=True, gt=0, le=MAX_RATE)]] | None = None
    arrivals: Literal["poisson", "constant"] = "poisson"
    concurrency: Axis[Count] | None = None
    speed: Axis[Annotated[float, Field(strict=True, ge=1e-3, le=1e6)]] | None = None
    seconds: Annotated[float, Field(strict=True, gt=0, le=MAX_SECONDS)] | None = None
    shared_prefix: Annotated[float, Field(strict=True, ge=0, lt=1)] = 0
    first_token_s: Positive | None = None
    token_s: Positive | None = None
    clients: Annotated[int, Field(strict=True, ge=1, le=MAX_CLIENTS)] | None = None
    # A server's limits, where it does not state them.
    kv_cache_tokens: _Limit | None = None
    max_sequences: _Limit | None = None
    step_tokens: _Limit | None = None

    @property
    def replays_trace(self) -> bool:
        return not (self.probe or self.rate or self.concurrency)

    @property
    def takes_grid(self) -> bool:
        return not (self.probe or self.workload)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        of_stages = ("workload", "rate", "concurrency", "speed", "seconds", "shared_prefix")
        if self.probe and (given := [name for name in of_stages if getattr(self, name)]):
            raise ValueError(f"a probe chooses its own requests, so load.{given[0]} goes with +sweep=load")
        if self.replays_trace and not self.workload:
            raise ValueError("give load.rate or load.concurrency, or a load.workload that has arrival times")
        if self.speed and not self.replays_trace:
            raise ValueError("speed is for a workload's own arrival times, so leave rate and concurrency out")
        if self.columns and not self.workload:
            raise ValueError("columns goes with load.workload")
        if sum(len(axis or ()) for axis in (self.rate, self.concurrency, self.speed)) > MAX_STAGES:
            raise ValueError(f"has more than {MAX_STAGES} stages; split them over several starts with one run_dir")
        return self
