"""HELM's scores with their intervals, beside what a request takes."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from helmeff_ray import units
from helmeff_ray.errors import listing
from helmeff_ray.reporting.targets import Row, ShownTarget

# A row of `tradeoff`.
Score = dict[str, Any]

_STANDINGS = {"unbeaten": "yes", "within noise": "within noise", "beaten": "no"}
_CHART_COLUMNS = (
    "group", "target", "kind", "metric", "lower_is_better", "score", "score_low", "score_high", "runtime_s", "low_s",
    "high_s", "extrapolated", "on_frontier",
)  # fmt: skip


@dataclass
class Scores:
    # Targets go by the page's names.
    rows: list[Score] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, rows: list[Score], warnings: list[str], targets: list[ShownTarget]) -> None:
        """A row does not say which run its target is from, so a name that two runs share stays as it is."""
        uses = Counter(target.stored.name for target in targets)
        names = {target.stored.name: target.name for target in targets if uses[target.stored.name] == 1}
        self.rows += [row | {key: names.get(row[key], row[key]) for key in ("target", "base_target")} for row in rows]
        self.warnings += [warning for warning in warnings if warning not in self.warnings]

    @property
    def is_shown(self) -> bool:
        return bool(self.rows or self.warnings)

    def _groups(self) -> tuple[dict[str, list[Score]], dict[str, list[Score]]]:
        """The top-level groups, and their parts such as MMLU's subjects. In each, the best score is first."""
        groups = defaultdict(list)
        scored = [row for row in self.rows if row["score"] is not None]
        for row in sorted(scored, key=lambda row: (row["group"], row["score"] * (1 if row["lower_is_better"] else -1))):
            groups[row["group"]].append(row)
        parts = {name: rows for name, rows in groups.items() if any(name.startswith(f"{other}_") for other in groups)}
        return {name: rows for name, rows in groups.items() if name not in parts}, parts

    def headline(self) -> str:
        wholes, _ = self._groups()
        if not wholes:
            return "There are no scores to show"
        if len(wholes) > 1:
            return f"Scores on {listing(wholes)}"
        ((group, (best, *others)),) = wholes.items()
        interval = f" ({_interval(best)})" * bool(_interval(best))
        text = f"{best['target']} scores {units.figure(best['score'])}{interval} on {group}"
        if not others:
            return text
        runner_up = others[0]
        return f"{text}; {runner_up['target']} scores {units.figure(runner_up['score'])}{_difference(best, runner_up)}"

    def flags(self) -> dict[str, list[str]]:
        """What a headline must say of the variants that score worse than their first."""
        worse = defaultdict(list)
        for group, rows in self._groups()[0].items():
            for row in rows:
                if row["verdict"] == "worse":
                    worse[row["target"]].append(group)
        return {target: [f"scores worse on {listing(groups)}"] for target, groups in worse.items()}

    def whole_rows(self) -> list[Row]:
        return [_row(row) for rows in self._groups()[0].values() for row in rows]

    def part_rows(self) -> list[Row]:
        return [_row(row) for rows in self._groups()[1].values() for row in rows]

    def chart(self) -> list[Score]:
        groups = [rows for level in self._groups() for rows in level.values()]
        return [{name: row[name] for name in _CHART_COLUMNS} for rows in groups for row in rows]


def _difference(best: Score, other: Score) -> str:
    """Variants are compared on the same instances, which says more than their two intervals."""
    for variant, base in ((best, other), (other, best)):
        if variant["base_target"] == base["target"]:
            return (
                ", which is within noise" if variant["verdict"] == "within noise" else ", which is worse beyond noise"
            )
    if best["score_low"] is None or other["score_low"] is None:
        return ", with no interval to judge by"
    overlap = best["score_low"] <= other["score_high"] and other["score_low"] <= best["score_high"]
    return ", and their intervals overlap" * overlap


def _interval(row: Score) -> str:
    low, high = row["score_low"], row["score_high"]
    return "" if low is None else f"{units.figure(low)} to {units.figure(high)}"


def _change(row: Score) -> str:
    if not row["verdict"]:
        return ""
    interval = f"{row['change_low']:+.3f} to {row['change_high']:+.3f}"
    return f"{row['verdict']}: {row['change']:+.3f} ({interval}) from {row['base_target']}"


def _row(row: Score) -> Row:
    runtime = units.duration_with_margin(row["runtime_s"], row["high_s"])
    return {
        "Target": f"{row['target']}, {row['group']}",
        "Score": units.figure(row["score"]),
        "95% interval": _interval(row),
        "Verdict": _change(row),
        "Metric": f"{row['metric']}, {'lower' if row['lower_is_better'] else 'higher'} is better",
        "Instances": f"{row['instances']:,}" if row["instances"] else "",
        "Runtime": runtime + " (extrapolated)" * bool(row["extrapolated"]),
        "Cost of 1,000": units.dollars(row["cost_usd"] and 1000 * row["cost_usd"]),
        "On the frontier": _STANDINGS.get(row["standing"], ""),
    }
