"""Turns one target's measurements into rows, and into its record in the manifest."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from helmeff_ray.backends.reports import Loaded, Usage
from helmeff_ray.measure.executor import Placement
from helmeff_ray.measure.sampling.rounds import Policy
from helmeff_ray.measure.secrets import Secrets
from helmeff_ray.store.manifest import Load
from helmeff_ray.store.resume import require_same
from helmeff_ray.store.set_up import SetUp
from helmeff_ray.store.writer import RunWriter
from helmeff_ray.targets.cells import Trial
from helmeff_ray.targets.layout import GIB
from helmeff_ray.targets.measurement import Measurement
from helmeff_ray.targets.target import Target

_LOGICAL_GPUS = "logical GPUs: no NVIDIA device was found, so it ran on CPUs that other targets may have shared"
_RANDOM_ROUTING = "random weights: routing among the experts, and so the time, may differ from the real model's"
_RANDOM_DRAFTS = "random weights: how many drafted tokens are accepted, and so the time, is not the real model's"
_RAN_EAGERLY = "ran eagerly, as it could not be replayed as CUDA graphs, so its times depend on the host's CPU"


def caveats_of(target: Target) -> Iterator[str]:
    """Return the caveats of a target whose runtime depends on the values of its weights."""
    if target.weights != "random":
        return
    if any(part and part.experts > 1 for part in (target.architecture, target.anatomy)):
        yield _RANDOM_ROUTING
    if target.engine_spec.speculates(target):
        yield _RANDOM_DRAFTS


class Recorder:
    def __init__(self, target: Target, sampling: Policy, writer: RunWriter) -> None:
        self.target, self.sampling, self.writer = target, sampling, writer
        self.secrets = Secrets(target, writer.manifest.config)
        self.record = writer.manifest.targets[target.name]
        # The columns that are the same in every row of a load.
        self._labels: dict[str, Any] = {
            "target": target.name,
            "model": target.model,
            "backend": target.backend,
            "kind": target.kind,
            "tp": self.record.settings["tp"],
            "pp": self.record.settings["pp"],
        }

    def loaded(self, ranks: list[Loaded], placement: Placement, load_s: float) -> None:
        """Raises InputError if the engine or the hardware is not that of the trials already stored."""
        first = ranks[0]
        machine, engine = first.machine, first.engine
        environment = {
            "device": placement.logical_gpu or " + ".join(sorted({rank.device for rank in ranks})),
            "gpus": self.target.ranks if machine.gpu else 0,
            "gpu_memory_gib": round(machine.gpu_memory_bytes / GIB) if machine.gpu_memory_bytes else None,
            "cpu_threads": None if machine.gpu else first.threads,
            "nodes": len(placement.nodes),
            "prompts": first.prompts,
            "dtype": engine.dtype,
            "versions": engine.versions,
            "settings": self.secrets.out_of_settings(engine.settings),
        }
        load = Load(
            nodes=placement.nodes,
            cpu=machine.cpu,
            driver=machine.driver,
            load_s=round(load_s, 3),
            max_sm_clock_mhz=first.max_sm_clock_mhz,
            sizes=engine.sizes,
        )
        self.began(environment, "; ".join(self._caveats(first, placement)) or None, load)
        for rank in ranks:
            self.record.warn(*rank.warnings)
        self.record.warn(*placement.warnings)

    def _caveats(self, loaded: Loaded, placement: Placement) -> Iterator[str]:
        if loaded.engine.caveat:
            yield loaded.engine.caveat
        if placement.logical_gpu:
            yield _LOGICAL_GPUS
        yield from caveats_of(self.target)
        if self.record.graph_failure:
            yield _RAN_EAGERLY

    def began(self, environment: dict[str, Any], caveat: str | None, load: Load) -> None:
        record = self.record
        require_same(self.target.name, SetUp.of(record), SetUp(record.settings, environment))
        record.environment, record.caveat = environment, caveat
        if any((earlier.cpu, earlier.driver) != (load.cpu, load.driver) for earlier in record.loads):
            record.warn("it was measured on hosts with different CPUs or GPU drivers; see `loads` in the manifest")
        record.loads.append(load)
        self._labels |= {
            "device": environment.get("device"),
            "dtype": environment.get("dtype"),
            "node": ",".join(load.nodes) or None,
            "load": len(record.loads) - 1,
            "caveat": caveat,
            "kv_cache_bytes": load.sizes.get("kv_cache_bytes"),
        }

    def reached_from(self, node: str) -> None:
        """An endpoint's node is its client's."""
        self.record.loads[-1].nodes = [node]
        self._labels["node"] = node

    def trial(self, trial: Trial, measured: Measurement) -> None:
        cell = trial.cell
        if measured.error:
            measured = replace(measured, error=self.secrets.out_of(measured.error))
        asked = {
            "trial_id": f"{self.target.name}/{cell}/{self._name_of(trial, measured)}",
            "attempt": trial.serial,
            "requested_prompt_tokens": cell.prompt_tokens,
            "requested_output_tokens": cell.output_tokens,
            "batch_size": cell.batch_size,
            "completions": cell.completions,
            "concurrency": cell.concurrency,
            "warmup": trial.warmup,
        }
        self.sampling.record(trial, measured)
        self.writer.add(self._labels | asked | measured.columns())

    def _name_of(self, trial: Trial, measured: Measurement) -> str:
        if not measured.ok:
            return f"x{trial.serial}"
        if trial.warmup:
            return f"w{trial.serial}"
        history = self.sampling.history
        return f"r{history.repeats[trial.cell] + history.lost_repeats[trial.cell]}"

    def closed(self, ranks: list[Usage]) -> None:
        if not ranks:
            return
        load = self.record.loads[-1]
        energies = [rank.energy_j for rank in ranks if rank.energy_j is not None]
        load.measuring_s = round(max(rank.seconds for rank in ranks), 3)
        load.recording_s = round(max(rank.recording_s for rank in ranks), 3)
        load.energy_j = round(sum(energies), 3) if len(energies) == len(ranks) else None
        load.gpu_memory_used_bytes = max(rank.gpu_memory_used_bytes or 0 for rank in ranks) or None
        for rank in ranks:
            self.record.warn(*rank.warnings)
