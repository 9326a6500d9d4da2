"""What differs in how two targets were set up."""

from helmeff_ray.analysis.estimates.stacks import loop_name
from helmeff_ray.store.manifest import TargetRecord
from helmeff_ray.store.run import RunTarget
from helmeff_ray.store.set_up import differences


def set_up_differences(old: RunTarget, new: RunTarget) -> list[str]:
    found = old.set_up.differences(new.set_up)
    if old.record.loads and new.record.loads:
        # A resume may move to another host, so these are no part of a set-up.
        old_host, new_host = (one.record.loads[-1].model_dump(include={"cpu", "driver"}) for one in (old, new))
        found += differences(old_host, new_host)
    return found


def describe_differences(olds: list[RunTarget], new: RunTarget) -> str:
    """Empty only if the software and the hardware are recorded, and are the same."""
    targets = [*olds, new]
    if any(target.record.helm_model for target in targets):
        return "HELM's runtime files do not record software or hardware"
    found = list(dict.fromkeys(line for old in olds for line in set_up_differences(old, new)))
    recorded = {"software": all(one.versions for one in targets), "hardware": all(one.device for one in targets)}
    if unrecorded := [what for what, is_recorded in recorded.items() if not is_recorded]:
        found.append(f"no record says whether its {' or '.join(unrecorded)} changed")
    return "; ".join(found)


def loop_warning(old: RunTarget, new: RunTarget) -> str | None:
    if old.record.cuda_graphs == new.record.cuda_graphs:
        return None
    return (
        f"the base is {_loop(old.record)} and the new run is {_loop(new.record)}; "
        "an eager loop's time includes the host's, so this is a change of method and not only of speed"
    )


def _loop(record: TargetRecord) -> str:
    if "cuda_graphs" not in record.engine_settings:
        return "not known to be replayed"
    return loop_name(record.cuda_graphs)
