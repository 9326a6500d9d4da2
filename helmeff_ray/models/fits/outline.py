"""The convex outline of the measured cells. A request outside it is an extrapolation."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.models.fits.samples import Floats

# In tokens. A request on an edge must not fall outside it by a rounding error.
_ROUNDING = 1e-6


class Outline(NamedTuple):
    """At each corner's prompt length, the fewest and most output tokens."""

    prompt: Floats
    fewest_output: Floats
    most_output: Floats

    @classmethod
    def from_rows(cls, rows: list[tuple[float, float, float]]) -> Self:
        return cls(*np.array(rows).T)

    @property
    def longest_context(self) -> float:
        return float((self.prompt + self.most_output).max())

    def excludes(self, prompt: Floats, output: Floats) -> NDArray[np.bool_]:
        outside = (prompt < self.prompt[0]) | (prompt > self.prompt[-1])
        outside |= output < np.interp(prompt, self.prompt, self.fewest_output) - _ROUNDING
        outside |= output > np.interp(prompt, self.prompt, self.most_output) + _ROUNDING
        return outside


def outline_of(prompt: Floats, output: Floats) -> list[tuple[float, float, float]]:
    """The rows of an Outline, as a surface stores them."""
    lengths, column = np.unique(prompt, return_inverse=True)
    fewest, most = np.full(len(lengths), np.inf), np.zeros(len(lengths))
    np.minimum.at(fewest, column, output)
    np.maximum.at(most, column, output)
    lower, upper = _upper_hull(lengths, -fewest), _upper_hull(lengths, most)
    corners = lengths[sorted({*lower, *upper})]
    lower_edge = np.interp(corners, lengths[lower], fewest[lower])
    upper_edge = np.interp(corners, lengths[upper], most[upper])
    return list(zip(corners.tolist(), lower_edge.tolist(), upper_edge.tolist(), strict=True))


def _upper_hull(x: Floats, y: Floats) -> list[int]:
    """Written out because Qhull refuses points on a line, which is what a one-axis grid is."""
    hull: list[int] = []
    for new in range(len(x)):
        while len(hull) > 1:
            before, last = hull[-2:]
            last_is_corner = (y[last] - y[before]) * (x[new] - x[before]) > (y[new] - y[before]) * (x[last] - x[before])
            if last_is_corner:
                break
            hull.pop()
        hull.append(new)
    return hull
