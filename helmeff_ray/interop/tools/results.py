"""What the importers of other tools' results share."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field, ValidationError, model_validator

from helmeff_ray.errors import InputError, describe
from helmeff_ray.interop.columns import MOST_TOKENS
from helmeff_ray.interop.imported import Imported, ImportOptions
from helmeff_ray.interop.set_ups import name_of
from helmeff_ray.interop.stages import (
    add_stage,
    floats_of,
    from_zero,
    note_survivors,
    overlapping,
    stage_name,
    summary_stage,
    timed_stage,
    untimed_stage,
)
from helmeff_ray.interop.tabular.failures import status_of_error
from helmeff_ray.store.manifest import StageRecord
from helmeff_ray.sweep.measurement import Status
from helmeff_ray.textfile import read_text

Reader = Callable[[Path, ImportOptions], list[Imported]]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Tokens = Annotated[int, Field(ge=0, le=MOST_TOKENS)]
_LONGEST_ERROR = 200
# A tool that sent more than this share of its requests this late did not offer the rate that it names.
_MOST_LATE_SHARE, _LATE_S = 0.05, 0.1
_NOT_SPACE = re.compile(r"\S")


class Request(BaseModel):
    """As its tool timed it: from when it was sent."""

    arrival_s: _Seconds | None = None
    # How long after it was due.
    late_s: float | None = None
    prompt_tokens: _Tokens | None = None
    output_tokens: _Tokens | None = None
    cached_tokens: _Tokens | None = None
    first_token_s: _Seconds | None = None
    runtime_s: _Seconds | None = None
    chunk_times_s: list[float] | None = None
    error: str | None = None
    status: str = Status.OK.value

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.error = self.error or None
        if self.error:
            self.status, self.error = status_of_error(self.error).value, self.error[:_LONGEST_ERROR]
        elif self.output_tokens == 0:
            self.status = Status.EMPTY.value
        elif not (self.prompt_tokens and self.output_tokens):
            self.status = Status.NO_USAGE.value
        elif not self.runtime_s or (self.first_token_s or 0) > self.runtime_s:
            raise ValueError("a request that succeeded has no runtime, or its first token after its end")
        return self


def chunk_times(first_s: float | None, gaps_s: Sequence[float] | None) -> list[float] | None:
    return list(accumulate(gaps_s, initial=first_s)) if first_s and gaps_s else None


def starts_as_json(head: bytes, *keys: str) -> bool:
    is_json = head.lstrip(b"\xef\xbb\xff\xfe\xbf \t\r\n").startswith((b"{", b"["))
    return is_json and all(f'"{key}"'.encode() in head for key in keys)


def documents(path: Path) -> Iterator[Any]:
    """The one JSON value of a file, or each of several."""
    text, decoder, end = read_text(path), json.JSONDecoder(), 0
    while following := _NOT_SPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, following.start())
        except json.JSONDecodeError as error:
            raise InputError(f"{path} line {error.lineno}: not valid JSON, or cut short ({error.msg}).") from error
        yield value


def reader_of(tool: str) -> Callable[[Reader], Reader]:
    """A file that is not as its tool writes it gets one kind of message, whichever key is amiss."""

    def decorate(read: Reader) -> Reader:
        @wraps(read)
        def checked(path: Path, options: ImportOptions) -> list[Imported]:
            try:
                return read(path, options)
            except InputError:
                raise
            except (
                LookupError,
                TypeError,
                ValueError,
                AttributeError,
                ArithmeticError,
                StopIteration,
                RecursionError,
            ) as error:
                raise InputError(f"{path} is not as {tool} writes its results: {_cause(error)}.") from error

        return checked

    return decorate


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ").lower()])
    return f"it has no {error}" if isinstance(error, KeyError) else describe(error, 160)


def new_target(path: Path, model: str | None, options: ImportOptions, kind: str = "denoised") -> Imported:
    """Named after its model if the file says which. Times that were taken over HTTP are denoised."""
    name = str(model or name_of(path))
    target = Imported(name, name, "imported", kind, is_named=bool(model))
    if options.columns:
        target.source_notes.append("--column is for tables, and is not used for it")
    return target


def add_requests(target: Imported, requests: Sequence[Request], record: StageRecord) -> None:
    """As trials if they were sent one at a time, and else as a stage. `record` has what the tool was asked for."""
    if not requests:
        target.notes.append(f"{stage_name(record)} has no finished request, and is left out")
        return
    rows = pa.Table.from_pylist([request.model_dump() for request in requests])
    is_timed = rows["arrival_s"].null_count == 0
    if is_timed:
        alone = not overlapping(floats_of(rows, "arrival_s"), floats_of(rows, "runtime_s")).any()
    else:
        alone = record.concurrency == 1 or not (record.concurrency or record.rate)
        if alone and not record.concurrency:
            target.source_notes.append(UNKNOWN_LOAD)
    if any(request.cached_tokens for request in requests):
        target.notes.append("some prompts were served from a prefix cache, which makes first tokens early")
    if alone:
        add_trials(target, rows)
    elif is_timed:
        _flag_late_sending(record, floats_of(rows, "late_s"))
        rows = rows.append_column("token_times_s", pa.array(map(_token_times, requests), pa.list_(pa.float64())))
        rows = rows.append_column("sent_s", rows["arrival_s"])
        add_stage(target, stage_name(record), timed_stage(from_zero(rows), record))
    else:
        target.notes.append("its requests have no start times, so only each stage's summary is kept")
        add_stage(target, stage_name(record), untimed_stage(rows, record))
    target.notes += record.warnings


UNKNOWN_LOAD = "nothing says whether its requests overlapped, so they are taken for trials that were sent one at a time"


def add_trials(target: Imported, rows: pa.Table) -> None:
    earlier = [] if target.trials is None else [target.trials]
    target.trials = pa.concat_tables([*earlier, rows], promote_options="permissive")


def add_summary(target: Imported, figures: dict[str, Any], record: StageRecord) -> None:
    stage = summary_stage(figures, record)
    note_survivors(stage)
    add_stage(target, stage_name(record), stage)
    target.notes += record.warnings


def _token_times(request: Request) -> list[float] | None:
    """Only if each token came by itself. A last chunk may just say why the reply ended."""
    times, tokens = request.chunk_times_s, request.output_tokens
    return times[:tokens] if times and tokens and len(times) in (tokens, tokens + 1) else None


def _flag_late_sending(record: StageRecord, late_s: np.ndarray) -> None:
    if record.rate and (share := float((late_s > _LATE_S).mean())) > _MOST_LATE_SHARE:
        record.warnings.append(
            f"at {record.rate:.4g} a second, the tool held back {share:.0%} of its requests for over {_LATE_S} s, "
            "a wait that its times leave out; the stage's rate is that at which they were sent"
        )
        record.client_limited, record.rate = True, None
