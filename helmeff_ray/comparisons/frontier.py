"""Accuracy against efficiency: the targets that nothing beats on both, by more than the uncertainty."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from helmeff_ray.comparisons.score_intervals import Interval, Sample, difference, interval_of


class Standing(StrEnum):
    UNBEATEN = "unbeaten"
    # Another's figures are better, by no more than their uncertainty on one of the two.
    WITHIN_NOISE = "within noise"
    BEATEN = "beaten"


class Point(NamedTuple):
    cost: float
    score: float
    # None takes the figure as exact.
    cost_interval: Interval | None = None
    sample: Sample | None = None


def standings(points: Sequence[Point], lower_is_better: bool = False, comparisons: int = 1) -> list[Standing]:
    sign = -1 if lower_is_better else 1
    found = []
    for point in points:
        ahead = [other for other in points if _is_ahead(other, point, sign)]
        if any(_costs_no_more(other, point) and _scores_no_worse(other, point, sign, comparisons) for other in ahead):
            found.append(Standing.BEATEN)
        else:
            found.append(Standing.WITHIN_NOISE if ahead else Standing.UNBEATEN)
    return found


def _is_ahead(one: Point, other: Point, sign: int) -> bool:
    is_tie = (one.cost, one.score) == (other.cost, other.score)
    return not is_tie and one.cost <= other.cost and sign * one.score >= sign * other.score


def _costs_no_more(one: Point, other: Point) -> bool:
    most = one.cost_interval.high if one.cost_interval else one.cost
    return most <= (other.cost_interval.low if other.cost_interval else other.cost)


def _scores_no_worse(one: Point, other: Point, sign: int, comparisons: int) -> bool:
    if one.sample is not None and one.sample is other.sample:
        return True  # One model's scores, on two kinds of hardware.
    if one.sample and other.sample and (lead := difference(other.sample, one.sample, comparisons)):
        return min(sign * end for end in lead.interval) >= 0
    return min(sign * end for end in _ends(one)) >= max(sign * end for end in _ends(other))


def _ends(point: Point) -> Interval:
    return (interval_of(point.sample) if point.sample else None) or Interval(point.score, point.score)
