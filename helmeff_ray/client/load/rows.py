"""A client's rows, packed until its stage has ended. Making tables of them meanwhile would make requests late."""

import math
from array import array
from collections import deque
from typing import NamedTuple

import numpy as np
import pyarrow as pa

_ROWS_A_BLOCK = 10_000


class Figures(NamedTuple):
    """The numeric columns of a load row."""

    arrival_s: float
    sent_s: float
    prompt_tokens: int | None
    output_tokens: int | None
    first_token_s: float | None
    runtime_s: float
    cached_tokens: int | None
    cost_usd: float | None


class _Block:
    def __init__(self) -> None:
        # Row after row, with NaN for what is not known.
        self.figures = array("d")
        self.statuses: list[str] = []
        self.errors: list[str | None] = []
        self.token_times_s: list[list[float] | None] = []


class PackedRows:
    def __init__(self) -> None:
        self._blocks: deque[_Block] = deque()

    def add(self, figures: Figures, status: str, error: str | None, token_times_s: list[float] | None) -> None:
        if not self._blocks or len(self._blocks[-1].statuses) == _ROWS_A_BLOCK:
            self._blocks.append(_Block())
        block = self._blocks[-1]
        block.figures.extend([math.nan if figure is None else figure for figure in figures])
        block.statuses.append(status)
        block.errors.append(error)
        block.token_times_s.append(token_times_s)

    def take_some(self) -> pa.Table | None:
        """None once all are taken."""
        if not self._blocks:
            return None
        block = self._blocks.popleft()
        figures = np.frombuffer(block.figures).reshape(-1, len(Figures._fields)).T
        columns = {
            name: pa.array(column, from_pandas=True) for name, column in zip(Figures._fields, figures, strict=True)
        }
        return pa.table(
            columns | {"status": block.statuses, "error": block.errors, "token_times_s": block.token_times_s}
        )
