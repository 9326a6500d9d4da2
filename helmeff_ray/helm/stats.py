"""HELM's statistics, of a whole run and of each instance."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

_EVERY_SPLIT = "__all__"


class Loose(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=True)


class Perturbation(Loose):
    name: str
    computed_on: str = "perturbed"
    robustness: bool = False
    fairness: bool = False

    def counts_for(self, name: str) -> bool:
        """`robustness` and `fairness` each stand for several perturbations."""
        return {"robustness": self.robustness, "fairness": self.fairness}.get(name, self.name == name)


class StatName(Loose):
    name: str
    split: str | None = None
    sub_split: str | None = None
    perturbation: Perturbation | None = None


class Stat(Loose):
    name: StatName
    count: int
    sum: float = 0

    def is_score(self, metric: str, split: str, perturbation: str | None) -> bool:
        """For a perturbation, the score is its worst case."""
        if self.name.name != metric or self.name.split not in (split, _EVERY_SPLIT):
            return False
        change = self.name.perturbation
        return (change and (change.name, change.computed_on)) == ((perturbation, "worst") if perturbation else None)


# There are millions of these two, and pydantic makes a dataclass faster than a model.
@dataclass(slots=True)
class _InstanceStatName:
    name: str
    split: str | None = None
    sub_split: str | None = None


@dataclass(slots=True)
class _InstanceStat:
    name: _InstanceStatName
    count: int
    sum: float = 0


class InstanceStats(Loose):
    instance_id: str
    train_trial_index: int = 0
    perturbation: Perturbation | None = None
    stats: list[_InstanceStat]


class Asked(NamedTuple):
    instance_id: str
    train_trial: int
    perturbation: Perturbation | None


class Value(NamedTuple):
    """One statistic of one entry of the file."""

    position: int
    asked: Asked
    split: str | None
    sub_split: str | None
    requests: int
    total: float

    @property
    def mean(self) -> float:
        return self.total / self.requests


class InstanceTable:
    """per_instance_stats.json, by column. As objects, one model's core scenarios would take gigabytes."""

    def __init__(self, entries: Sequence[InstanceStats]) -> None:
        self.asked = [Asked(entry.instance_id, entry.train_trial_index, entry.perturbation) for entry in entries]
        # By metric, split and sub-split: a position, a count and a sum, again and again.
        self._columns: dict[tuple[str, str | None, str | None], array[float]] = defaultdict(lambda: array("d"))
        for position, entry in enumerate(entries):
            for stat in entry.stats:
                if stat.count:
                    name = stat.name
                    self._columns[name.name, name.split, name.sub_split].extend((position, stat.count, stat.sum))

    def values(self, metric: str, split: str | None = None) -> Iterator[Value]:
        """Return the values of one split, or of every split if none is given."""
        for (name, own_split, sub_split), column in self._columns.items():
            if name == metric and (split is None or own_split in (split, _EVERY_SPLIT)):
                for position, count, total in zip(column[::3], column[1::3], column[2::3], strict=True):
                    yield Value(int(position), self.asked[int(position)], own_split, sub_split, int(count), total)
