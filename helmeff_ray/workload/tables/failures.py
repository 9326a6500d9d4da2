"""Which rows are failed requests. A table may say so in several columns, and each of them counts."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from helmeff_ray.arguments import column_flag
from helmeff_ray.targets.measurement import Status
from helmeff_ray.workload.tables.columns import as_chosen, ending_in, named, no_such_column, plain
from helmeff_ray.workload.tables.values import BLANK_WORDS, FALSE_WORDS, TRUE_WORDS

# Spellings are compared without letter case and punctuation.
_GOOD_WORDS = frozenset(
    {"ok", "okay", "success", "successful", "succeeded", "complete", "completed", "done", "finished", "pass", "passed",
     "good", "true", "yes", "statuscodeok"}
)  # fmt: skip
_BAD_WORDS = {
    **{plain(status): status for status in Status if status is not Status.OK},
    **dict.fromkeys(("oom", "cudaoom"), Status.OUT_OF_MEMORY),
    **dict.fromkeys(("timedout", "expired", "deadlineexceeded"), Status.TIMEOUT),
    **dict.fromkeys(("throttled", "ratelimit", "toomanyrequests"), Status.RATE_LIMITED),
    **dict.fromkeys(
        ("err", "errored", "fail", "failed", "failure", "exception", "abort", "aborted", "canceled", "cancelled", "ko"),
        Status.ERROR,
    ),
}
_NO_ERROR_WORDS = frozenset({"[]", "{}", "no error", "no errors", "no_error"})
_HTTP_CODE = re.compile(r"(?:http\S* )?([1-5]\d\d)(\.0+|\W\D*)?")
_HTTP_FAILURE = re.compile(r"(?:^|error '|HTTP |status[ =:]+)([45]\d\d)\b")
_FAILURE_PHRASES = {
    "toomanyrequests": Status.RATE_LIMITED,
    "timeout": Status.TIMEOUT,
    **dict.fromkeys(("internalservererror", "serviceunavailable", "badgateway"), Status.SERVER_ERROR),
    **dict.fromkeys(("connect", "brokenpipe"), Status.CONNECTION_ERROR),
}
_TOO_MANY_REQUESTS = 429
# Everything inside an object under one of these keys tells of an error.
_ERROR_OBJECTS = frozenset({"error", "errors", "exception"})
_MOST_NAMED_VALUES = 3


def _known_status(text: str) -> Status | None:
    if code := _HTTP_CODE.fullmatch(text):
        if int(code[1]) == _TOO_MANY_REQUESTS:
            return Status.RATE_LIMITED
        return {"2": Status.OK, "4": Status.REJECTED, "5": Status.SERVER_ERROR}.get(code[1][0], Status.ERROR)
    return Status.OK if plain(text) in _GOOD_WORDS else _BAD_WORDS.get(plain(text))


def status_of_error(message: str) -> Status:
    """Classify another tool's error message, so that a server that sheds load can be told from a bad request."""
    if code := _HTTP_FAILURE.search(message):
        return _known_status(code[1]) or Status.ERROR
    return next((status for words, status in _FAILURE_PHRASES.items() if words in plain(message)), Status.ERROR)


def _by_status(text: str) -> Status | None:
    if text in ("1", "1.0"):
        return None  # A flag's success, or an exit code's failure.
    return _known_status(text) or Status.ERROR


def _by_response_status(text: str) -> Status | None:
    # In OpenAI's Responses API, this is a reply that reached its token limit. It was served and billed.
    return Status.OK if text == "incomplete" else _by_status(text)


def _by_error(text: str) -> Status:
    if text in _NO_ERROR_WORDS or text in FALSE_WORDS:
        return Status.OK
    says_success = text not in TRUE_WORDS and _known_status(text) is Status.OK
    return Status.OK if says_success else Status.ERROR


def _by_success(text: str) -> Status | None:
    if text in TRUE_WORDS:
        return Status.OK
    return Status.ERROR if text in FALSE_WORDS else _known_status(text)


def _by_exit_code(text: str) -> Status:
    return Status.OK if text in ("0", "0.0") else _known_status(text) or Status.ERROR


def _by_timeout(text: str) -> Status | None:
    if text in TRUE_WORDS:
        return Status.TIMEOUT
    return Status.OK if text in FALSE_WORDS else None


def _by_finish_reason(text: str) -> Status:
    return _BAD_WORDS.get(plain(text), Status.OK)


def _by_outcome(text: str) -> Status | None:
    # Under such a heading, a number or a "yes" may be the reply itself.
    return None if text in TRUE_WORDS or text[0].isdigit() else _known_status(text)


@dataclass(frozen=True)
class Signal:
    """One way in which a column can say that a request failed."""

    name: str
    aliases: tuple[str, ...]
    # What a cell in lower case says; None if that cannot be told.
    verdict: Callable[[str], Status | None]
    # Such a heading is used for other things too, so a cell that cannot be told is not an error.
    may_be_unrelated: bool = False
    # Whether a request that went well should say so.
    states_success: bool = False


SIGNALS = (
    Signal(
        "status",
        ("status_code", "http_status", "http_status_code", "http_code", "response_code", "response_status",
         "request_status", "status_text"),
        _by_status,
        states_success=True,
    ),
    Signal(
        "error",
        ("errors", "err", "error_code", "error_message", "error_msg", "err_msg", "error_type", "error_text",
         "error_reason", "error_class", "error_detail", "error_details", "exception", "exception_type", "traceback",
         "failure", "failure_reason", "fail_reason", "fail", "failed", "is_failed", "is_failure", "errored", "is_error",
         "has_error", "had_error", "request_failed", "cancelled", "canceled", "was_cancelled", "aborted", "oom"),
        _by_error,
    ),
    Signal(
        "success",
        ("succeeded", "successful", "is_success", "is_successful", "was_successful", "request_success", "ok", "is_ok"),
        _by_success,
        states_success=True,
    ),
    Signal("exit_code", ("exit_status", "return_code", "rc"), _by_exit_code),
    Signal("finish_reason", ("stop_reason", "done_reason"), _by_finish_reason),
    Signal("timeout", ("timed_out", "is_timeout"), _by_timeout, may_be_unrelated=True),
    Signal("completed", ("complete", "finished", "done", "is_complete"), _by_success, may_be_unrelated=True),
    Signal("outcome", ("state", "result", "result_type"), _by_outcome, may_be_unrelated=True),
)  # fmt: skip
# A nested one may be of something else, as `user.status` is.
_INNER_STATUS = Signal("status", (), _known_status, may_be_unrelated=True)


def locate_signals(headings: Sequence[str], chosen: Mapping[str, str], where: str) -> dict[int, Signal]:
    """The columns that can signal a failure, by their position."""
    found: dict[int, Signal] = {}
    spoken_for = {index for choice in chosen.values() for index in as_chosen(headings, choice)}
    for signal in SIGNALS:
        if signal.name == "status" and any("incomplete_details" in heading for heading in headings):
            signal = replace(signal, verdict=_by_response_status)
        if signal.name in chosen:
            choice = chosen[signal.name]
            positions = as_chosen(headings, choice) + _inside(headings, {plain(choice.rpartition(".")[2])} - {""})
            if choice and not positions:
                raise no_such_column(signal.name, headings, chosen, where)
        else:
            names = (signal.name, *signal.aliases)
            positions = named(headings, names) + ending_in(headings, names)
            if signal.verdict is _by_error:
                positions += _inside(headings, _ERROR_OBJECTS)
            positions = [position for position in positions if position not in spoken_for]
        for position in positions:
            is_inner_status = signal.name not in chosen and headings[position].lower().endswith(".status")
            found.setdefault(position, _INNER_STATUS if is_inner_status and signal.name == "status" else signal)
    return found


def _inside(headings: Sequence[str], objects: frozenset[str] | set[str]) -> list[int]:
    return [index for index, heading in enumerate(headings) if objects & set(map(plain, heading.split(".")[:-1]))]


class UnknownVerdict(ValueError):
    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


@dataclass
class Failures:
    failed: NDArray[np.bool_]
    # Each column that showed a failure has the rows' statuses here, and its own cells. Other rows are null.
    _statuses: list[pa.ChunkedArray] = field(default_factory=list)
    _cells: list[pa.ChunkedArray] = field(default_factory=list)
    # What those columns said, for a warning.
    evidence: list[str] = field(default_factory=list)
    # Rows that are blank under a heading where others say that they went well.
    _unstated: dict[str, NDArray[np.bool_]] = field(default_factory=dict)

    def add(self, heading: str, signal: Signal, cells: pa.ChunkedArray) -> bool:
        """Returns whether every cell was understood."""
        texts = [text for text in pc.unique(cells).drop_null().to_pylist() if text.lower() not in BLANK_WORDS]
        verdicts = {text: signal.verdict(text.lower()) for text in texts}
        unknown = [text for text, verdict in verdicts.items() if verdict is None]
        if unknown and not signal.may_be_unrelated:
            raise UnknownVerdict(
                pc.index(cells, unknown[0]).as_py(),
                f"{heading} {unknown[0]!r:.40} could mean success or failure. Write ok or failed; or say what the "
                f"column is with {column_flag('success', heading)} or {column_flag('exit_code', heading)}; "
                f"or pass over it with {column_flag(signal.name)}",
            )
        bad = {text: verdict.value for text, verdict in verdicts.items() if verdict and verdict is not Status.OK}
        if bad:
            self._add_bad(heading, bad, cells)
        if signal.states_success and Status.OK in verdicts.values():
            self._unstated[heading] = ~pc.is_in(cells, pa.array(texts)).to_numpy()
        return not unknown

    def _add_bad(self, heading: str, statuses: dict[str, str], cells: pa.ChunkedArray) -> None:
        texts = list(statuses)
        which = pc.index_in(cells, pa.array(texts))
        self.failed |= which.is_valid().to_numpy()
        self._statuses.append(pc.take(pa.array(list(statuses.values())), which))
        self._cells.append(pc.take(pa.array(texts), which))
        shown = [f"{text!r:.40}" for text in texts[:_MOST_NAMED_VALUES]]
        if len(texts) > len(shown):
            shown.append("others")
        self.evidence.append(f"{heading} is {' or '.join(shown)}")

    def status(self) -> pa.ChunkedArray:
        return pc.coalesce(*self._statuses, pa.repeat(Status.OK.value, len(self.failed)))

    def error(self) -> pa.ChunkedArray:
        """The table's own words. A later column's are preferred, since an error says more than a status."""
        return pc.coalesce(*reversed(self._cells), pa.nulls(len(self.failed), pa.string()))

    def caveats(self) -> list[str]:
        counts = {heading: int((blank & ~self.failed).sum()) for heading, blank in self._unstated.items()}
        return [
            f"{heading} is blank in {count:,} of its rows, which are taken to have succeeded"
            for heading, count in counts.items()
            if count
        ]
