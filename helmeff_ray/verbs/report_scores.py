"""For a report: the scores that its runs hold, and those of a suite from elsewhere."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from helmeff_ray.errors import InputError
from helmeff_ray.interop.helm.own_suite import has_scores
from helmeff_ray.reporting.scores import Scores
from helmeff_ray.reporting.targets import Run, ShownTarget
from helmeff_ray.verbs.tables import Result

# `tradeoff`, with the user's choices and prices filled in.
Tradeoff = Callable[..., Result]


def scores_of(runs: list[Run], targets: list[ShownTarget], suite: Path | None, tradeoff: Tradeoff) -> Scores:
    """A suite that the user named must be usable. A run's own scores that are not cost it only this section."""
    scores = Scores()
    timed = [run.folder for run in runs if any(target.is_timed for target in targets if target.run is run)]
    if suite:
        result = tradeoff(suite, from_runs=timed or None)
        scores.add(_named(result.passed_on().to_pylist(), targets), result.warnings)
    for run in runs:
        if not has_scores(run.folder) or (suite and suite.resolve() == run.folder.resolve()):
            continue
        try:
            # Its own trials, where it has any: another run may have a target of the same name.
            result = tradeoff(run.folder, from_runs=None if run.folder in timed else timed or None)
        except InputError as error:
            scores.add([], [f"{run.name}: its scores are left out. {error}"])
        else:
            own = [target for target in targets if target.run is run]
            scores.add(_named(result.table.to_pylist(), own), result.warnings)
    return scores


def _named(rows: list[dict[str, Any]], targets: list[ShownTarget]) -> list[dict[str, Any]]:
    """A row does not say which run its target is of, so a name that two have stays as it is."""
    keys = [target.key for target in targets]
    names = {target.key: target.name for target in targets if keys.count(target.key) == 1}
    return [row | {column: names.get(row[column], row[column]) for column in ("target", "base_target")} for row in rows]
