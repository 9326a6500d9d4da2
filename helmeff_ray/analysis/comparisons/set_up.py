"""What differs in how two targets were set up."""

from helmeff_ray.analysis.estimates.stacks import loop_name
from helmeff_ray.store.manifest import TargetRecord
from helmeff_ray.store.set_up import SetUp, differences


def set_up_differences(old: TargetRecord, new: TargetRecord) -> list[str]:
    found = SetUp.of(old).differences(SetUp.of(new))
    if old.loads and new.loads:
        # A resume may move to another host, so these are no part of a set-up.
        old_host, new_host = (record.loads[-1].model_dump(include={"cpu", "driver"}) for record in (old, new))
        found += differences(old_host, new_host)
    return found


def describe_differences(olds: list[TargetRecord], new: TargetRecord) -> str:
    """Empty only if the software and the hardware are recorded, and are the same."""
    records = [*olds, new]
    if any(record.helm_model for record in records):
        return "HELM's runtime files do not record software or hardware"
    found = list(dict.fromkeys(line for old in olds for line in set_up_differences(old, new)))
    unrecorded = [
        what
        for what, key in (("software", "versions"), ("hardware", "device"))
        if not all((record.environment or {}).get(key) for record in records)
    ]
    if unrecorded:
        found.append(f"no record says whether its {' or '.join(unrecorded)} changed")
    return "; ".join(found)


def loop_warning(old: TargetRecord, new: TargetRecord) -> str | None:
    if old.cuda_graphs == new.cuda_graphs:
        return None
    return (
        f"the base is {_loop(old)} and the new run is {_loop(new)}; an eager loop's time includes the host's, "
        "so this is a change of method and not only of speed"
    )


def _loop(record: TargetRecord) -> str:
    if "cuda_graphs" not in record.engine_settings:
        return "not known to be replayed"
    return loop_name(record.cuda_graphs)
