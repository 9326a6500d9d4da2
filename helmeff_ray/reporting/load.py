"""Latency against sustained load: measured stages, over simulated curves, with the limits."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from helmeff_ray import units
from helmeff_ray.reporting.stages import MeasuredStage, Mix
from helmeff_ray.reporting.targets import Row, ShownTarget, by_note, some_of
from helmeff_ray.serving.stage_summary import PERCENTILES, Limits

_WAITS = {"first_token": "First token", "token": "Per token"}
# Other tools often keep only a mean.
_STATISTICS = {**{f"p{percent}": f"{percent}th percentile" for percent in PERCENTILES}, "p50": "median", "mean": "mean"}


class Goal(NamedTuple):
    """Of so many percent of the requests; and the rate that must be served, if one is known."""

    limits: Limits
    percentile: float
    rate: float | None = None

    @property
    def statistic(self) -> str:
        return f"p{self.percentile:g}"

    def __str__(self) -> str:
        parts = [
            f"{words} under {units.duration(limit)}"
            for words, limit in zip(("first tokens", "later tokens"), self.limits, strict=True)
            if limit
        ]
        return f"{self.percentile:g}% of {' and of '.join(parts)}"


class Curve(NamedTuple):
    target: ShownTarget
    mix: Mix
    # Rows of `simulate`, by rising rate.
    rows: list[dict[str, Any]]


@dataclass
class Load:
    goal: Goal
    # Whether the user asked about load, so that it leads the page.
    was_asked_for: bool
    mixes: list[Mix]
    curves: list[Curve] = field(default_factory=list)
    notes: list[tuple[str, str | None]] = field(default_factory=list)

    @property
    def is_shown(self) -> bool:
        return bool(self.was_asked_for or self.mixes or self.notes)

    @property
    def _stages(self) -> list[MeasuredStage]:
        def order(stage: MeasuredStage) -> tuple[str, float]:
            return stage.target.name, stage.load or 0

        return [stage for mix in self.mixes for stage in sorted(mix.stages, key=order)]

    def headline(self) -> str:
        stages = self.mixes[0].stages if self.mixes else []
        if not stages:
            return "No stage of sustained load was measured" + " with these requests" * bool(self._stages)
        sound = [stage for stage in stages if stage.load and not stage.doubts and self._is_within(stage) is not False]
        if not sound:
            return "No measured stage kept up" + f" with {self.goal}" * any(self.goal.limits) + " without a failure"
        best = max(sound, key=lambda stage: stage.load or 0)
        within = f" with {self.goal}" * bool(self._is_within(best))
        return (
            f"{best.target.name} served {units.figure(best.load)} requests a second{within}, the most that was measured"
        )

    def _is_within(self, stage: MeasuredStage) -> bool | None:
        """None without a limit, and where a summary lacks that percentile."""
        limits = {wait: limit for wait, limit in zip(_WAITS, self.goal.limits, strict=True) if limit}
        columns = {f"{wait}_{self.goal.statistic}_s": limit for wait, limit in limits.items()}
        if not columns or not columns.keys() <= stage.figures.keys():
            return None
        # A percentile that lies among the failed requests is None.
        return all(stage.figures[name] is not None and stage.figures[name] <= limit for name, limit in columns.items())

    def caveats(self) -> list[str]:
        notes = [*self.notes, *((stage.target.name, stage.target.record.caveat) for stage in self._stages)]
        return [f"{some_of(names)}: {note}." for note, names in by_note(notes).items()]

    def stage_rows(self) -> list[Row]:
        return [self._stage_row(stage) for stage in self._stages]

    def _stage_row(self, stage: MeasuredStage) -> Row:
        record, figures = stage.record, stage.figures
        row = {
            "Measured stage": f"{stage.target.name}, {stage.name}",
            "Offered": f"{record.concurrency:,} at once" if record.concurrency else _per_second(record.rate),
            "Served": _per_second(figures.get("requests_per_s")),
        }
        for wait, words in _WAITS.items():
            for statistic in dict.fromkeys(["mean", "p50", self.goal.statistic]):
                row[f"{words}, {statistic}"] = units.duration(figures.get(f"{wait}_{statistic}_s"))
        within = {True: ["within the limits"], False: ["over a limit"], None: []}[self._is_within(stage)]
        return row | {
            "Verdict": ", ".join([*within, *stage.doubts]),
            "Requests": f"{figures['requests']:,.0f}" if figures.get("requests") else "",
            "Mean lengths": str(stage.lengths or ""),
        }

    def chart(self) -> dict[str, Any]:
        targets = dict.fromkeys([*(stage.target for stage in self._stages), *(curve.target for curve in self.curves)])
        styles = {target: style for style, target in enumerate(targets)}
        return {
            "mixes": [self._mix_chart(mix, styles) for mix in self.mixes],
            "statistics": _STATISTICS
            | {self.goal.statistic: _STATISTICS.get(self.goal.statistic, self.goal.statistic)},
            "limited_statistic": self.goal.statistic,
            "limits": dict(zip(_WAITS, self.goal.limits, strict=True)),
        }

    def _mix_chart(self, mix: Mix, styles: dict[ShownTarget, int]) -> dict[str, Any]:
        stages = [
            _owner(stage.target, styles)
            | {"stage": stage.name, "load": stage.load, "doubts": stage.doubts, "times": _times(stage.figures)}
            | {"is_open_loop": stage.record.is_open_loop}
            for stage in mix.stages
            if stage.load
        ]
        curves = [
            _owner(curve.target, styles)
            | {"points": [{"load": row["rate"], "times": _times(row)} for row in curve.rows]}
            for curve in self.curves
            if curve.mix is mix
        ]
        return {"label": mix.label, "stages": stages, "curves": curves}


def _owner(target: ShownTarget, styles: dict[ShownTarget, int]) -> dict[str, Any]:
    return {"name": target.name, "style": styles[target]}


def _times(figures: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if name.startswith(("first_token_", "token_")) and value}


def _per_second(rate: float | None) -> str:
    return f"{units.figure(rate)}/s" if rate else ""
