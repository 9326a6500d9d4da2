"""Server-sent events, by the rules of the HTML standard."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LINE_END = re.compile(r"\r\n|\r|\n")


class Event(NamedTuple):
    # When the last of its data arrived.
    at: float
    name: str
    data: str


def _lines(chunks: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, str]]:
    decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
    unfinished: list[str] = []
    after_return = False
    for at, chunk in chunks:
        if not (text := decoder.decode(chunk)):
            continue
        first, *others = _LINE_END.split(text.removeprefix("\n") if after_return else text)
        after_return = text.endswith("\r")
        unfinished.append(first)
        for piece in others:
            yield at, "".join(unfinished)
            unfinished = [piece]


def parse_events(chunks: Iterable[tuple[float, bytes]]) -> Iterator[Event]:
    """`chunks` are arrival times and bytes, split anywhere. An event that no blank line ends is dropped."""
    name, data, arrived = "", list[str](), 0.0
    for at, line in _lines(chunks):
        field, _, value = line.partition(":")
        if not line:
            if data:
                yield Event(arrived, name, "\n".join(data))
            name, data = "", []
        elif field == "event":
            name = value.removeprefix(" ")
        elif field == "data":
            data.append(value.removeprefix(" "))
            arrived = at
