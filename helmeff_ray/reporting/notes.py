"""The foot of a page: each target's warnings, and what it ran on."""

import re
from collections.abc import Iterator

from helmeff_ray.reporting.failures import Failures
from helmeff_ray.reporting.targets import ShownTarget, by_note

_MOST_CELLS_NAMED = 12
# A fit counts only the attempts that were sent alone. The page counts all, once.
_FITS_COUNT = re.compile(r"\d+ of \d+ attempts failed \(")


def warnings_of(targets: list[ShownTarget]) -> dict[str, list[str]]:
    return by_note((target.name, note) for target in targets for note in _warnings(target))


def _warnings(target: ShownTarget) -> Iterator[str | None]:
    record, failures = target.record, Failures(target.trials)
    if record.state != "done":
        yield f"{record.state}: {record.error}" if record.error else record.state
    yield from (record.caveat, record.shortfall, *record.warnings)
    yield from (warning for warning in target.model.warnings if not _FITS_COUNT.match(warning))
    yield failures.sentence()
    yield from failures.by_cause()
    for reason, cells in record.skipped_cells.items():
        more = f" and {len(cells) - _MOST_CELLS_NAMED} more" if len(cells) > _MOST_CELLS_NAMED else ""
        yield f"cells left out ({reason}): {', '.join(cells[:_MOST_CELLS_NAMED])}{more}"
    for name, stage in record.stages.items():
        yield from (f"in the stage {name}, {warning}" for warning in stage.warnings)


def set_ups_of(targets: list[ShownTarget]) -> dict[str, list[str]]:
    return by_note(
        (_with_key(target), " · ".join(filter(None, [_hardware(target), _software(target)])))
        for target in targets
        if target.record.environment
    )


def _with_key(target: ShownTarget) -> str:
    return target.name if target.key in target.name else f"{target.name} (--target {target.key})"


def _hardware(target: ShownTarget) -> str:
    record, parts = target.record, [target.runs_on]
    if threads := (record.environment or {}).get("cpu_threads"):
        parts.append(f"{threads} threads")
    if record.loads and record.loads[-1].driver:
        parts.append(f"driver {record.loads[-1].driver}")
    return ", ".join(filter(None, parts))


def _software(target: ShownTarget) -> str:
    settings, environment = target.record.settings, target.record.environment or {}
    parts = [settings["backend"]]
    if target.record.cuda_graphs:
        parts.append("CUDA graphs")
    if dtype := environment.get("dtype"):
        parts.append(dtype)
    tp, pp = settings.get("tp") or 1, settings.get("pp") or 1
    if tp * pp > 1:
        parts.append(f"tp={tp} pp={pp}")
    if weights := settings.get("weights"):
        parts.append(f"{weights} weights")
    parts += [f"{name} {version}" for name, version in (environment.get("versions") or {}).items()]
    return ", ".join(parts)
