"""Trials join a run folder only if they measure the same thing as those already in it."""

from collections.abc import Collection
from dataclasses import replace

from helmeff_ray.errors import InputError
from helmeff_ray.store.manifest import Manifest, TargetRecord
from helmeff_ray.store.migration import settings_of_new_targets
from helmeff_ray.store.set_up import SetUp
from helmeff_ray.targets.expand import with_least_output
from helmeff_ray.targets.target import Target

_MOST_DIFFERENCES = 4


def require_same(name: str, stored: SetUp, now: SetUp) -> None:
    if found := stored.differences(now):
        raise InputError(
            f"Cannot resume {name}: {'; '.join(found[:_MOST_DIFFERENCES])}. Use another run_dir for this measurement."
        )


def as_begun(targets: list[Target], manifest: Manifest, measured: Collection[str]) -> list[Target]:
    """The targets as they must be loaded to go on with the trials that are stored."""

    def resumed(target: Target) -> Target:
        if target.name in measured:
            record = manifest.targets[target.name]
            if target.endpoint and (record.least_output_tokens or 0) > target.endpoint.min_output_tokens:
                return with_least_output(target, record.least_output_tokens or 0)
            if target.auto_layout:  # It goes on in the layout that was chosen then.
                target = replace(target, tp=record.settings["tp"], pp=record.settings["pp"], auto_layout=False)
            return replace(target, begun_with=record.engine_settings, graph_failure=record.graph_failure)
        return replace(target, begun_with=settings_of_new_targets(manifest))

    return list(map(resumed, targets)) if measured else targets


def check_targets(manifest: Manifest, targets: list[Target], measured: Collection[str]) -> None:
    """`measured` names the targets that have a good row. The others may be corrected, and new ones added."""
    for target in targets:
        if target.name in measured:
            stored, settings = SetUp.of(manifest.targets[target.name]), target.settings()
            # What is not known yet is checked when it is: the layout by the driver, the rest when it loads.
            if target.auto_layout:
                settings |= {"tp": stored.asked["tp"], "pp": stored.asked["pp"]}
            if target.error is not None:
                settings["architecture"] = stored.asked["architecture"]
            require_same(target.name, stored, SetUp(settings))


def enrol(manifest: Manifest, targets: list[Target], measured: Collection[str]) -> None:
    """Give each target a record for this start. Stored targets keep theirs only if they have measurements."""
    kept = {name: record for name, record in manifest.targets.items() if name in measured}
    for target in targets:
        if target.name in kept and target.error is None:
            require_same(target.name, SetUp.of(kept[target.name]), SetUp(target.settings()))
        earlier = manifest.targets.get(target.name)
        record = kept.setdefault(
            target.name, TargetRecord(settings=target.settings(), loads=earlier.loads if earlier else [])
        )
        record.state, record.error = "waiting", None
        record.helm_name, record.training = target.helm_name, target.training
        record.anatomy = target.anatomy or record.anatomy
        record.price = target.endpoint.price if target.endpoint else None
        record.skipped_cells = {}
        record.note_skipped(target)
    manifest.targets = kept
