"""Which of a target's scores a run folder holds already."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from helmeff_ray.errors import InputError
from helmeff_ray.interop.helm.own_suite import notes_of_target
from helmeff_ray.store.set_up import differences
from helmeff_ray.sweep.target import Target

# They change how fast a target answers, and not what.
_ONLY_SPEED = ("tp", "pp", "spread_stages", "stream", "architecture")
_MOST_DIFFERENCES = 4


def identity_of(target: Target) -> dict[str, Any]:
    """What must stay the same for two answers to be those of one model."""
    settings = {name: value for name, value in target.settings().items() if name not in _ONLY_SPEED}
    return dict(json.loads(json.dumps(settings | {"context_tokens": target.context_tokens})))


def scored_entries(run_dir: Path, target: Target, max_instances: int) -> set[str]:
    """Those scored with another `max_instances` are to be done again. Refuses the scores of another model."""
    stored = notes_of_target(run_dir, target.name)
    for notes in stored if target.error is None else ():
        if found := differences(notes.settings, identity_of(target)):
            changes = "; ".join(found[:_MOST_DIFFERENCES])
            raise InputError(f"Cannot resume {target.name}: {changes}. Use another run_dir for these scores.")
    current = [notes for notes in stored if notes.max_instances == max_instances]
    if os.environ.get("HELM_CREDENTIALS"):  # What was skipped may have been set up since.
        current = [notes for notes in current if not notes.skipped]
    runs = Counter(notes.entry for notes in current)
    return {notes.entry for notes in current if runs[notes.entry] >= notes.runs_of_entry}
