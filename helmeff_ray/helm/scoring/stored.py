"""Which of a target's scores a run folder holds already."""

import json
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from helmeff_ray.config.score import Score
from helmeff_ray.errors import InputError
from helmeff_ray.helm.own_suite import BY_SERVER, notes_of_target
from helmeff_ray.store.set_up import differences
from helmeff_ray.targets.target import Target

# These settings change how fast a target answers, but not what it answers.
_ONLY_SPEED = ("tp", "pp", "spread_stages", "stream", "architecture")
_MOST_DIFFERENCES = 4
# How an earlier release began its warning of replies that were no answers.
_UNANSWERED = "over 10% of its replies"


def identity_of(target: Target) -> dict[str, Any]:
    """What must stay the same for two answers to be those of one model."""
    settings = {name: value for name, value in target.settings().items() if name not in _ONLY_SPEED}
    return dict(json.loads(json.dumps(settings | {"context_tokens": target.context_tokens})))


def scored_entries(run_dir: Path, target: Target, max_instances: int, outdated: Collection[Path] = ()) -> set[str]:
    """Return the entries that are already scored with this `max_instances`. Another model's scores are refused."""
    stored = notes_of_target(run_dir, target.name)
    for notes in stored.values() if target.error is None else ():
        if found := differences(notes.settings, identity_of(target)):
            changes = "; ".join(found[:_MOST_DIFFERENCES])
            raise InputError(f"Cannot resume {target.name}: {changes}. Use another run_dir for these scores.")
    current = [notes for run, notes in stored.items() if notes.max_instances == max_instances and run not in outdated]
    if os.environ.get("HELM_CREDENTIALS"):  # What was skipped may have been set up since.
        current = [notes for notes in current if not notes.skipped]
    runs = Counter(notes.entry for notes in current)
    return {notes.entry for notes in current if runs[notes.entry] >= notes.runs_of_entry}


def outdated_runs(run_dir: Path, target: Target, score: Score, chat_template: str | None) -> dict[Path, str]:
    """Why each run that was made in another way cannot stand beside those that would be made now."""
    reasons = {}
    for run, notes in notes_of_target(run_dir, target.name).items():
        if chat_template not in (BY_SERVER, notes.chat_template):
            reasons[run] = "with another chat template" if notes.chat_template else "without its chat template"
        elif notes.format_instructions != score.format_instructions:
            reasons[run] = "with another score.format_instructions"
        elif notes.replies.get("out_of_room") and notes.reasoning_tokens != score.reasoning_tokens:
            reasons[run] = "with another score.reasoning_tokens"
        elif notes.reasoning_tokens is None and any(_UNANSWERED in warning for warning in notes.warnings):
            reasons[run] = "without room to reason"
    return reasons


def set_aside(runs: Collection[Path], folder: Path) -> None:
    """Moves runs out of the suite, into a new numbered folder under `folder`."""
    kept = folder / str(len(list(folder.glob("*"))) + 1)
    kept.mkdir(parents=True, exist_ok=True)
    for run in runs:
        run.rename(kept / run.name)
