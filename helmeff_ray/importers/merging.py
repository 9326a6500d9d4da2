"""Run folders become one. Like set-ups share a target; unlike ones are kept apart."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.arguments import flag
from helmeff_ray.errors import InputError
from helmeff_ray.importers.imported import Imported, ImportedStage
from helmeff_ray.importers.records import as_record, as_trials, with_limits
from helmeff_ray.importers.run_table import RunRecord, copy_side_files, run_record
from helmeff_ray.importers.same_server import stages_disagree, trials_disagree
from helmeff_ray.importers.stages import free_name, named_beside
from helmeff_ray.store.lock import is_being_written
from helmeff_ray.store.manifest import Manifest, TargetRecord
from helmeff_ray.store.run import Run, RunTarget
from helmeff_ray.store.schema import TRIALS
from helmeff_ray.store.set_up import SetUp
from helmeff_ray.store.stages import write_stage
from helmeff_ray.store.writer import RunWriter


@dataclass
class Merge:
    """Adds to a manifest, and collects the rows that go with it."""

    manifest: Manifest
    run_dir: Path
    # The rows that the folder has already, and those to be added.
    stored: pa.Table
    trials: list[pa.Table] = field(default_factory=list)
    # The rows to be written, by the names of a target and its stage.
    stages: dict[tuple[str, str], pa.Table] = field(default_factory=dict)
    # By source, the name that each of its targets has here.
    names: dict[Path, dict[str, str]] = field(default_factory=dict)
    # Each folder of a run's other files, the names that its targets have here, and what to call it.
    side_files: list[tuple[Path, Mapping[str, str], str]] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)

    def add_imported(self, target: Imported, source: Path) -> None:
        if target.trials is None and not (target.stages or target.helm_model or target.record):
            raise InputError(f"{source} has no finished request of {target.name} but warm-ups.")
        record = as_record(target, source)
        if earlier := self.manifest.targets.get(target.name):
            self._extend(earlier, record, target)
            whose = f"{source}: {target.name} in {self.run_dir}"
            target.stages = named_beside(self._stages_of(target.name), target.stages, target.is_named, whose)
        else:
            self.manifest.targets[target.name] = record
        if target.trials is not None:
            self.trials.append(as_trials(target))
        for name, stage in target.stages.items():
            self._add_stage(target.name, name, stage)
        if target.run:
            self._add_run_record(target.run, {}, source)
        if target.side_files:
            self.side_files.append((target.side_files, {}, source.resolve().parent.name))

    def _extend(self, earlier: TargetRecord, later: TargetRecord, target: Imported) -> None:
        """A target may gain stages, and its first trials; what it has is never added to or replaced."""
        taken = f"{self.run_dir} already has the target {target.name}"
        has_trials = earlier.trials_done and target.trials is not None
        if has_trials or earlier.helm_model or later.helm_model or not (earlier.stages or target.stages):
            raise InputError(f"{taken}. Import into another folder.")
        ours, theirs = _facts(earlier), _facts(later)
        if target.gpus is None and target.tp is None and "gpus" in ours:
            theirs.pop("gpus", None)  # It was only assumed.
        for name in ours.keys() & theirs.keys():
            if ours[name] != theirs[name]:
                raise InputError(
                    f"{taken}, whose {name} is {ours[name]} and not {theirs[name]}. Give {flag('--target')} NAME."
                )
        earlier.environment = _stated(later.environment or {}) | _stated(earlier.environment or {})
        earlier.settings |= {key: value for key, value in later.settings.items() if earlier.settings.get(key) is None}
        earlier.limits, earlier.anatomy = with_limits(earlier.limits, later.limits), earlier.anatomy or later.anatomy
        if target.trials is not None:
            earlier.trials_done = earlier.trials_planned = later.trials_done
            earlier.settings["kind"] = target.kind
        earlier.caveat = "; ".join(dict.fromkeys(filter(None, [earlier.caveat, later.caveat]))) or None
        earlier.warn(*later.warnings)
        self.notes.append((target.name, f"added to what {self.run_dir} had of it, as of the same server"))

    def _target(self, name: str) -> RunTarget:
        return RunTarget(Run(self.run_dir, self.manifest), name)

    def _stages_of(self, target: str) -> dict[str, ImportedStage]:
        stages, stored = {}, self._target(target)
        for name, record in stored.stages.items():
            rows = self.stages.get((target, name))
            stages[name] = ImportedStage(record, stored.requests(name) if rows is None and record.file else rows)
        return stages

    def _add_stage(self, target: str, name: str, stage: ImportedStage) -> None:
        self.manifest.targets[target].stages[name] = stage.record
        if stage.rows is not None:
            self.stages[target, name] = stage.rows

    def save(self, writer: RunWriter) -> None:
        """Raises OSError, and then nothing has changed."""
        with writer.all_or_nothing(pa.concat_tables([TRIALS.empty_table(), *self.trials])) as staged:
            for (target, name), rows in self.stages.items():
                write_stage(staged, target, name, self.manifest.targets[target].stages[name], [rows])
            for folder, names, label in self.side_files:
                self.notes += copy_side_files(folder, staged, names, label, beside=self.run_dir)

    def add_runs(self, run_dirs: Sequence[Path]) -> None:
        for run_dir in run_dirs:
            if is_being_written(run_dir):
                raise InputError(f"{run_dir} is being written to. Wait for its sweep, or name another {flag('--out')}.")
            self._add(Run.open(run_dir))

    def _add(self, source: Run) -> None:
        run_dir, trials, names, run = source.folder, source.trials(), {}, run_record(source)
        if not len(trials) and not any(target.stages for target in source.targets.values()):
            # It has no rows that would show a repeat, and its spending would count twice.
            known = [origin.model_dump(exclude={"folder", "names"}) for origin in self.manifest.merged]
            if run.origins[-1].model_dump(exclude={"folder", "names"}) in known:
                raise InputError(f"{run_dir} is merged already. Name each run once.")
        for name, target in source.targets.items():
            names[name] = self._add_target(target, target.rows_in(trials), self._namesakes(name, run))
        self.names[run_dir] = names
        self._add_run_record(run, names, run_dir)
        self.side_files.append((run_dir, names, run_dir.resolve().name))

    def _add_run_record(self, run: RunRecord, names: Mapping[str, str], source: Path) -> None:
        for entry, price in run.prices.items():
            if self.manifest.prices.setdefault(names.get(entry, entry), price) != price:
                self.notes.append((entry, f"{source} has another price for it, which is not used; see --prices"))
        for origin in run.origins:
            origin.names = {old: names.get(new, new) for old, new in origin.names.items()}
        self.manifest.merged += run.origins
        self.manifest.hardware += [node for node in run.hardware if node not in self.manifest.hardware]

    def _namesakes(self, name: str, run: RunRecord) -> list[str]:
        """Our targets that were measured under the same name, before a merge kept either one apart."""
        measured_as = {old for origin in run.origins for old, new in origin.names.items() if new == name}
        return [new for origin in self.manifest.merged for old, new in origin.names.items() if old in measured_as]

    def _add_target(self, source: RunTarget, rows: pa.Table, namesakes: list[str]) -> str:
        name, record, run_dir = source.name, source.record.model_copy(deep=True), source.run.folder
        stages = {
            stage: ImportedStage(own, source.requests(stage) if own.file else None)
            for stage, own in record.stages.items()
        }
        record.stages = {}
        targets = self.manifest.targets
        for known in [known for known in targets if known in namesakes or f"{known}/".startswith(f"{name}/")]:
            self._refuse_repeats(known, rows, run_dir)
            named_beside(self._stages_of(known), stages, True, f"{run_dir}: {known}")
        unlike = {
            known: _differences(targets[known], record) or self._disagreements(known, rows, stages)
            for known in dict.fromkeys([name, *namesakes])
            if known in targets
        }
        if same := next((known for known, reasons in unlike.items() if not reasons), None):
            rows = self._after(same, targets[same], rows if same == name else _renamed(rows, name, same))
            name, stages = same, named_beside(self._stages_of(same), stages, True, same)
            _join(targets[name], record)
            self.notes.append((name, f"joined with that of {run_dir}, which has the same set-up"))
        elif name in unlike:
            new_name = free_name(f"{name}/{run_dir.resolve().name}", targets)
            self.notes.append((name, f"that of {run_dir} is kept apart as {new_name}, since {unlike[name][0]}"))
            rows, name = _renamed(rows, name, new_name), new_name
        self.manifest.targets.setdefault(name, record)
        self.trials.append(rows)
        for stage_name, stage in stages.items():
            self._add_stage(name, stage_name, stage)
        return name

    def _disagreements(self, name: str, rows: pa.Table, stages: Mapping[str, ImportedStage]) -> list[str]:
        earlier = self._target(name)
        if not earlier.url:
            return []
        found = trials_disagree(self._rows_of(name), rows) or stages_disagree(
            self._stages_of(name), stages, earlier.record.limits
        )
        return [f"another server may have been behind its URL: {found}"] if found else []

    def _rows_of(self, name: str) -> pa.Table:
        return pa.concat_tables([self.stored, *self.trials]).filter(pc.field("target") == name)

    def _refuse_repeats(self, name: str, rows: pa.Table, run_dir: Path) -> None:
        """The same trials twice would halve the uncertainty, and add no knowledge."""
        started = rows["started_at"].drop_null()
        identity = "started_at" if len(started) else "runtime_s"
        ours, theirs = self._rows_of(name)[identity].drop_null(), rows[identity].drop_null()
        repeated = pc.is_in(theirs, ours.combine_chunks())
        if len(theirs) and (pc.any if len(started) else pc.all)(repeated).as_py():
            raise InputError(f"{run_dir} has trials of {name} that are merged already. Name each run once.")

    def _after(self, name: str, earlier: TargetRecord, rows: pa.Table) -> pa.Table:
        """Attempts, bursts and loads are numbered on from the earlier run's."""
        last_attempt = pc.max(self._rows_of(name)["attempt"]).as_py() or 0
        for column, offset in {"attempt": last_attempt, "burst": last_attempt, "load": len(earlier.loads)}.items():
            rows = _with(rows, column, pc.add(rows[column], offset))
        return _with(rows, "trial_id", pc.binary_join_element_wise(rows["trial_id"], str(last_attempt), "+"))


def _stated(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _facts(record: TargetRecord) -> dict[str, Any]:
    """What must agree, where both of two files say it."""
    found = {name: (record.environment or {}).get(name) for name in ("device", "dtype", "gpus")}
    return _stated(found | record.limits.model_dump()) | record.engine_settings  # There, None means "off".


def _differences(earlier: TargetRecord, later: TargetRecord) -> list[str]:
    if earlier.helm_model or later.helm_model:
        return ["a cost model in HELM's format has no trials to join"]
    if earlier.settings.get("backend") == "imported" or not (earlier.environment and later.environment):
        return ["no record says that its set-up is the same"]
    found = SetUp.of(earlier).differences(SetUp.of(later))
    ours, theirs = (record.limits.model_dump(exclude_none=True) for record in (earlier, later))
    found += [
        f"{key} was {ours[key]}, and is now {theirs[key]}" for key in ours if theirs.get(key, ours[key]) != ours[key]
    ]
    return found or ([] if earlier.caveat == later.caveat else [f"its caveat is {json.dumps(later.caveat)}"])


def _join(earlier: TargetRecord, later: TargetRecord) -> None:
    earlier.loads += later.loads
    earlier.scores = later.scores | earlier.scores
    earlier.limits = with_limits(earlier.limits, later.limits)
    earlier.trials_done += later.trials_done
    earlier.trials_planned += later.trials_planned
    earlier.warn(*later.warnings)
    for reason, cells in later.skipped_cells.items():
        earlier.skipped_cells[reason] = list(dict.fromkeys([*earlier.skipped_cells.get(reason, []), *cells]))


def _with(rows: pa.Table, name: str, values: pa.ChunkedArray) -> pa.Table:
    index = rows.column_names.index(name)
    return rows.set_column(index, rows.field(index), values.cast(rows.field(index).type))


def _renamed(rows: pa.Table, old: str, new: str) -> pa.Table:
    rows = _with(rows, "target", pa.repeat(new, len(rows)))
    return _with(rows, "trial_id", pc.replace_substring(rows["trial_id"], old, new, max_replacements=1))
