"""For a report: each of its runs that is not a baseline, against the baselines."""

from collections.abc import Iterator
from pathlib import Path

from helmeff_ray.analysis.comparisons.findings import Finding, Verdict
from helmeff_ray.analysis.comparisons.gate import compare_runs
from helmeff_ray.analysis.comparisons.measured import Measured, read_targets
from helmeff_ray.errors import InputError
from helmeff_ray.interop.helm.names import is_same_model
from helmeff_ray.reporting.changes import Changes
from helmeff_ray.reporting.targets import ShownTarget
from helmeff_ray.store.run import Run
from helmeff_ray.verbs.tables import warn_once


def changes_against(
    base_dirs: list[Path], names: dict[Path, str], runs: dict[str, Run], shown: list[ShownTarget]
) -> Changes:
    """`names` are those of the runs, by their resolved paths."""
    resolved = [folder.resolve() for folder in base_dirs]
    for folder in base_dirs:
        if resolved.count(folder.resolve()) > 1:
            raise InputError(f"{folder} is given twice, which would misstate the drift between runs. Name it once.")
    baselines = [read_targets(folder) for folder in base_dirs]
    new_runs = {name: run for name, run in runs.items() if run.folder.resolve() not in resolved}
    changes = Changes(list(new_runs), [names[folder] for folder in resolved])
    if not new_runs:
        changes.notes.append((next(iter(runs)), "it is a baseline itself; name the new run as RUN"))
    for run_name, run in new_runs.items():
        try:
            comparison = compare_runs(baselines, read_targets(run.folder), None, is_same_model)
        except InputError as error:
            changes.notes.append((run_name, f"not compared. {error}"))
            continue
        # With one new run, the headline says which it is.
        on_page = {
            one.stored.name: one.name if len(new_runs) > 1 else one.short_name for one in shown if one.run is run
        }
        changes.findings += [finding.row() | {"target": on_page[finding.target]} for finding in comparison.findings]
        changes.notes += [(on_page.get(name, name), note) for name, note in comparison.notes]
    changes.findings += [finding.row() for finding in _missing(baselines, changes)]
    warn_once(changes.notes)
    return changes


def _missing(baselines: list[list[Measured]], changes: Changes) -> Iterator[Finding]:
    """`compare` gives these a row only when it gates."""
    compared = [f", {row['base_target']}, " for row in changes.findings]
    for name in dict.fromkeys(old.name for baseline in baselines for old in baseline if old.is_fitted):
        if compared and not any(f", {name}, " in bases for bases in compared):
            yield Finding(target=name, verdict=Verdict.MISSING, error="no new target has this name, kind and lengths")
