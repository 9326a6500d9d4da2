"""The foot of a page: each target's warnings, and what it ran on."""

import re
from collections.abc import Iterator

from helmeff_ray.errors import by_note
from helmeff_ray.reporting.failures import Failures
from helmeff_ray.reporting.targets import ShownTarget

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
        yield from (f"in the stage {name}, {note}" for note in stage.warnings if note not in (record.caveat or ""))


def set_ups_of(targets: list[ShownTarget]) -> dict[str, list[str]]:
    return by_note(
        (_with_key(target), " · ".join(filter(None, [_hardware(target), _software(target)])))
        for target in targets
        if target.stored.has_loaded
    )


def _with_key(target: ShownTarget) -> str:
    return target.name if target.stored.name in target.name else f"{target.name} (--target {target.stored.name})"


def _hardware(target: ShownTarget) -> str:
    record, parts = target.record, [target.runs_on]
    if threads := target.stored.cpu_threads:
        parts.append(f"{threads} threads")
    if record.loads and record.loads[-1].driver:
        parts.append(f"driver {record.loads[-1].driver}")
    return ", ".join(filter(None, parts))


def _software(target: ShownTarget) -> str:
    stored = target.stored
    tp, pp = stored.tp or 1, stored.pp or 1
    parts = [stored.backend, "CUDA graphs" * bool(stored.record.cuda_graphs), stored.dtype]
    parts += [f"tp={tp} pp={pp}" * (tp * pp > 1), stored.weights and f"{stored.weights} weights"]
    parts += [f"{name} {version}" for name, version in stored.versions.items()]
    return ", ".join(filter(None, parts))
