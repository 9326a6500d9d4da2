"""A site's Slurm settings."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from helmeff_ray.config.fields import Count, Section

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::([0-5]?\d))?(?::([0-5]?\d))?")
_MOST_BARE_MINUTES = 999
_OF_THE_JOB = re.compile(r"--(clusters?|nodes|nodelist|exclude|gres|tres-per-task|(ntasks|gpus|cpus|mem)(-per-\w+)?)")
_OF_THE_SCRIPT = {"--output", "--pty", "--multi-prog", "--kill-on-bad-exit"}


def time_limit_s(text: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _TIME.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a Slurm time such as 90, 12:00:00 or 1-12:00:00")
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:
        return ((days * 24 + first) * 60 + second) * 60 + third
    return first * 60 + second


def _time(text: str) -> str:
    # Another tool's YAML reader may already have turned 12:00:00 into 43200.
    if text.isdigit() and int(text) > _MOST_BARE_MINUTES:
        raise ValueError(f'{text} could be minutes, or an unquoted H:M:S that YAML read as a number; write "H:M:S"')
    time_limit_s(text)
    return text


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"must be one line of text, not {text!r}")
    return text


def _option(text: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z0-9_-]*(=.*)?", text):
        raise ValueError(f"{text!r} is not of the form --name or --name=value")
    return text


def _step_option(text: str) -> str:
    name, _, value = text.partition("=")
    if _OF_THE_JOB.fullmatch(name):
        raise ValueError(f"{name} says what the job gets, and its steps use all of that; put it in slurm.directives")
    if name in _OF_THE_SCRIPT:
        raise ValueError(f"{name} would undo how the job starts its steps and reads their output")
    if name == "--export" and value.split(",")[0] != "ALL":
        raise ValueError("--export must begin with ALL, since Ray's token reaches the steps in their environment")
    return text


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Line = Annotated[str, AfterValidator(_one_line)]
Option = Annotated[Line, AfterValidator(_option)]


class Slurm(Section):
    account: Line | None = None
    partition: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    nodes: Count = 1
    gpu_type: Line | None = None
    gpus_per_node: Annotated[int, Field(strict=True, ge=0, le=64)] = 8
    cpus_per_node: Count | None = None
    memory: Line | None = None
    time: Annotated[str, AfterValidator(_time)] = "04:00:00"
    modules: Annotated[tuple[Line, ...], BeforeValidator(_listed)] = ()
    setup: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    image: Line | None = None
    mounts: Annotated[tuple[Line, ...], BeforeValidator(_listed)] = ()
    container: tuple[str, ...] | str = ()
    python: str | None = None
    interface: Line | None = None
    directives: Annotated[tuple[Option, ...], BeforeValidator(_listed)] = ()
    srun_options: Annotated[tuple[Annotated[Option, AfterValidator(_step_option)], ...], BeforeValidator(_listed)] = ()
    stop_before_s: Annotated[int, Field(strict=True, ge=1, le=65535)] = 120
    max_requeues: Annotated[int, Field(strict=True, ge=0, le=1000)] = 3
    startup_s: Count = 300

    @model_validator(mode="after")
    def _time_to_work(self) -> Self:
        # Slurm may send its warning a minute early.
        if 0 < time_limit_s(self.time) <= self.stop_before_s + 60:
            raise ValueError(
                f"time={self.time} leaves no time before the stop at stop_before_s={self.stop_before_s}. "
                "Slurm reads 12:00 as minutes and seconds"
            )
        return self
