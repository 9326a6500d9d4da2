"""Runs one rank of one target: makes prompts, calls the backend and reads the GPU around it."""

import errno
import gc
import os
import sys
import time
from dataclasses import replace

from helmeff_ray.backends.cuda_build import driver_problem
from helmeff_ray.backends.gpu_meter import SHORTEST_ENERGY_TRIAL_S, GpuMeter
from helmeff_ray.backends.machine import Machine, gpu_handles, this_machine
from helmeff_ray.backends.protocol import Backend, DoesNotFit, Generation, RecordsGraphs, Seat
from helmeff_ray.backends.reports import Batch, Loaded, Usage
from helmeff_ray.errors import InputError, describe
from helmeff_ray.targets.assets.tokenizers import prompt_maker, tokenizer_id
from helmeff_ray.targets.cells import Cell, Trial
from helmeff_ray.targets.measurement import Measurement, Status
from helmeff_ray.targets.prompts import PromptText
from helmeff_ray.targets.registry import backend_class
from helmeff_ray.targets.target import Target

OTHER_PROCESS = "another process was using its GPU, so these timings are not those of a dedicated device"
_TENANT_CHECK_S = 5.0
_LONGEST_REASON = 200
_FIRST_WITH_BFLOAT16 = 8.0


def is_out_of_memory(error: BaseException) -> bool:
    # By name, since torch may not be imported, and other engines have a class of that name too.
    if isinstance(error, MemoryError) or any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    # torch's CPU allocator, NCCL and users' engines report running out of memory only in the error's text.
    return any(words in str(error).lower() for words in ("outofmemory", "out of memory", "can't allocate memory"))


class Worker:
    def __init__(self, target: Target, seat: Seat, text: PromptText, gpu_ids: list[str]) -> None:
        """`gpu_ids` are the entries of CUDA_VISIBLE_DEVICES that this worker's engine computes on."""
        self._target, self._seat = target, seat
        self._machine = this_machine([] if seat.device == "cpu" else gpu_ids or None)
        if target.loads_model and (problem := driver_problem(self._machine)):
            raise InputError(problem)
        # An engine that spans nodes has GPUs that this process cannot read; a part would pass for the whole.
        whole = not target.one_process or len(gpu_ids) == target.ranks
        self._meter = GpuMeter(gpu_handles(gpu_ids) if whole and seat.device != "cpu" else [])
        self._warnings = [OTHER_PROCESS] if self._meter.processes_that_stay() else []
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        # Registering a graph's buffers can hang collectives across nodes. NCCL reads this when the ranks connect.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        self._prompts = prompt_maker(target, text, seat.seed)
        self._prompt_source = text.source if tokenizer_id(target) else "random ids"
        self.backend: Backend = backend_class(target.engine_spec)(
            replace(target, dtype=dtype_on_machine(target, self._machine)), seat
        )
        self._recorder = self.backend if isinstance(self.backend, RecordsGraphs) and self.backend.replays else None
        self._recording_s = self._recording_j = 0.0
        self._latest_s: dict[Cell, float] = {}
        self._own_processes: int | None = None
        self._tenants_checked = 0.0
        self._memory_used: int | None = None
        # The objects of a loaded engine would otherwise be walked by collections inside timed requests.
        gc.collect()
        gc.freeze()
        self._first_trial: tuple[float, float | None] | None = None

    def loaded(self) -> Loaded:
        return Loaded(
            engine=self.backend.describe(),
            machine=self._machine,
            device=self._machine.gpu or self._machine.cpu,
            threads=self._seat.threads,
            prompts=self._prompt_source,
            warnings=list(self._warnings),
            max_sm_clock_mhz=self._meter.max_sm_clock_mhz(),
            replays=self._recorder is not None,
        )

    def replay_problem(self) -> str | None:
        """Why this load's replay cannot be trusted. A recording that failed may have left the device unusable."""
        assert self._recorder is not None
        try:
            self._recorder.prove_replay()
        except Exception as error:
            return describe(error, _LONGEST_REASON)
        return None

    def measure(self, trials: list[Trial]) -> Batch:
        if self._first_trial is None:
            self._first_trial = time.monotonic(), self._meter.energy_j()
        rows = []
        for trial in trials:
            started_at = time.time()
            try:
                self._record_if_needed(trial.cell)
                started_at = time.time()
                rows.append(self._trial(trial, started_at))
            except Exception as error:
                status = Status.OUT_OF_MEMORY if is_out_of_memory(error) else Status.ERROR
                rows.append(Measurement(status, describe(error), started_at))
                if status is Status.ERROR or not self._survives(error):
                    return Batch(rows, usable=False)
        if time.monotonic() - self._tenants_checked > _TENANT_CHECK_S:
            self._check_tenants()
        return Batch(rows)

    def _survives(self, error: Exception) -> bool:
        """Only a lone process can go on, since other ranks would be left waiting for this one."""
        if isinstance(error, DoesNotFit):
            return self._target.one_process
        return self._target.ranks == 1 and self._target.engine_spec.survives_out_of_memory

    def _record_if_needed(self, cell: Cell) -> None:
        if self._recorder is None or not self._recorder.must_record(cell):
            return
        began, energy_before = time.monotonic(), self._meter.energy_j()
        try:
            self._recorder.record(cell)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            advice = f"try model.{self._target.model}.engine.cuda_graphs=false in a new run_dir"
            raise RuntimeError(f"cannot record {cell} ({describe(error, _LONGEST_REASON)}); {advice}") from error
        finally:
            self._recording_s += time.monotonic() - began
            self._recording_j += _difference(self._meter.energy_j(), energy_before) or 0.0

    def _trial(self, trial: Trial, started_at: float) -> Measurement:
        cell = trial.cell
        prompts = self._prompts.prompts(trial)
        torch = sys.modules.get("torch")
        cuda = torch.cuda if torch and self._computes_here() and torch.cuda.is_initialized() else None
        if cuda:
            cuda.reset_peak_memory_stats()
        # Reading the counter takes milliseconds, which short trials should not pay for nothing.
        long_enough = self._latest_s.get(cell, SHORTEST_ENERGY_TRIAL_S) >= SHORTEST_ENERGY_TRIAL_S / 2
        energy_before = self._meter.energy_j() if long_enough else None

        generation = self.backend.generate(prompts, cell.output_tokens, cell.completions)

        energy = None
        if energy_before is not None and generation.runtime_s >= SHORTEST_ENERGY_TRIAL_S:
            energy = _difference(self._meter.energy_j(), energy_before)
        self._latest_s[cell] = generation.runtime_s
        peak = generation.peak_memory_bytes
        if peak is None and cuda:
            peak = cuda.max_memory_allocated()
        output_tokens = _checked_length(generation, cell)
        return Measurement(
            Status.OK,
            started_at=started_at,
            prompt_tokens=generation.prompt_tokens,
            output_tokens=output_tokens,
            finish_reason="length" if output_tokens >= cell.output_tokens else "stop",
            runtime_s=generation.runtime_s,
            first_token_s=generation.token_times_s[0] if generation.token_times_s else None,
            token_times_s=generation.token_times_s or None,
            device_s=generation.device_s,
            energy_j=energy,
            peak_memory_bytes=peak,
            throttling=self._meter.throttling(),
            sm_clock_mhz=self._meter.sm_clock_mhz(),
        )

    def _computes_here(self) -> bool:
        return self._seat.device != "cpu" and (self._target.ranks == 1 or not self._target.one_process)

    def _check_tenants(self) -> None:
        self._tenants_checked = time.monotonic()
        if (used := self._meter.memory_used_bytes()) is not None:
            self._memory_used = max(used, self._memory_used or 0)
        count = self._meter.processes()
        if self._own_processes is None:
            self._own_processes = count
        elif count > self._own_processes and OTHER_PROCESS not in self._warnings:
            self._warnings.append(OTHER_PROCESS)

    def close(self) -> Usage:
        began, energy_before = self._first_trial or (time.monotonic(), None)
        seconds = time.monotonic() - began - self._recording_s
        energy = _difference(_difference(self._meter.energy_j(), energy_before), self._recording_j)
        self._check_tenants()
        self.backend.close()
        gc.unfreeze()
        if seconds < SHORTEST_ENERGY_TRIAL_S:
            energy = None
        return Usage(seconds, energy, self._memory_used, self._warnings, self._recording_s)


def dtype_on_machine(target: Target, machine: Machine) -> str:
    if machine.compute_capability is None:
        return target.dtype_on(on_gpu=False)
    has_bfloat16 = machine.compute_capability >= _FIRST_WITH_BFLOAT16
    if target.dtype == "bfloat16" and not has_bfloat16:
        raise InputError(f"a {machine.gpu} only emulates bfloat16; use dtype=float16")
    return target.dtype_on(on_gpu=True, has_bfloat16=has_bfloat16)


def _difference(after: float | None, before: float | None) -> float | None:
    return after - before if after is not None and before is not None and after > before else None


def _checked_length(generation: Generation, cell: Cell) -> int:
    lengths = {len(tokens) for tokens in generation.tokens}
    if len(generation.tokens) != cell.sequences or len(lengths) != 1 or lengths == {0}:
        raise RuntimeError(f"asked for {cell}, the engine gave {len(generation.tokens)} sequences of {sorted(lengths)}")
    if not 0 < generation.runtime_s < float("inf"):
        raise RuntimeError(f"the engine reported a runtime of {generation.runtime_s} s")
    return lengths.pop()
