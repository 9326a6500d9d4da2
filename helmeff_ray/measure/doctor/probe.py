"""Load a small model on an engine, in fresh processes, and time it as a sweep would."""

import concurrent.futures
import statistics
import tempfile
from dataclasses import dataclass, replace
from typing import Any

from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.reports import Loaded
from helmeff_ray.backends.worker import Worker
from helmeff_ray.errors import describe
from helmeff_ray.measure.child import Child, ChildDied
from helmeff_ray.measure.devices import visible_gpus
from helmeff_ray.measure.doctor.check import Examination
from helmeff_ray.targets.architecture import read_architecture
from helmeff_ray.targets.cells import Cell, Trial
from helmeff_ray.targets.prompts import PromptText
from helmeff_ray.targets.registry import require_installed
from helmeff_ray.targets.target import Target

# Eight layers of Llama 3.1 8B: 4 GB, which any supported GPU holds. On a CPU, a toy of the same kind.
_ON_A_GPU = {"num_hidden_layers": 8, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 14336}
_ON_A_CPU = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 512}
_LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 4096, "max_position_embeddings": 2048}
_CELL = Cell(prompt_tokens=128, output_tokens=32)
_WARM_UPS, _TRIALS = 2, 15
_COMPARED_PROMPTS = 8


class ProbeFailed(Exception):
    pass


@dataclass(frozen=True)
class Probe:
    loaded: Loaded
    replay_problem: str | None = None
    # The TPOT of each trial.
    token_times_s: tuple[float, ...] = ()
    # The greedy first token of a few fixed prompts.
    first_tokens: tuple[int, ...] = ()

    @property
    def token_s(self) -> float:
        return statistics.median(self.token_times_s)


class Prober:
    """Runs in a child process. A failure comes back as text, since the parent lacks the engine's exceptions."""

    def importable(self, backend: str) -> bool | str:
        try:
            require_installed(backend)
        except Exception as error:
            return describe(error)
        return True

    def bandwidths(self, gpus: int) -> list[tuple[str, float]] | str:
        from helmeff_ray.backends.bandwidth import measure_bandwidth

        try:
            return [(gpu, rate) for gpu, rate in map(measure_bandwidth, range(gpus))]
        except Exception as error:
            return describe(error)

    def engine(self, target: Target, seat: Seat, gpu_ids: list[str]) -> Probe | str:
        try:
            return self._probe(Worker(target, seat, PromptText("filler", ""), gpu_ids))
        except Exception as error:
            return describe(error)

    def _probe(self, worker: Worker) -> Probe:
        loaded = worker.loaded()
        if loaded.replays and (problem := worker.replay_problem()):
            return Probe(loaded, problem)
        rows = worker.measure([Trial(_CELL, serial, serial) for serial in range(_WARM_UPS + _TRIALS)]).rows
        if failed := [row for row in rows if not row.ok]:
            raise ProbeFailed(failed[0].error)
        steps = _CELL.output_tokens - 1
        times = [((row.runtime_s or 0) - (row.first_token_s or 0)) / steps for row in rows[_WARM_UPS:]]
        prompts = [list(range(start, start + _CELL.prompt_tokens)) for start in range(_COMPARED_PROMPTS)]
        first_tokens = [worker.backend.generate([prompt], 1, 1).tokens[0][0] for prompt in prompts]
        worker.close()
        return Probe(loaded, None, tuple(times), tuple(first_tokens))


def ask(exam: Examination, method: str, calls: list[tuple[Any, ...]], gpu_ids: list[str]) -> Any:
    """Runs each call in a child process, all at once, and returns each child's last answer."""
    variables = exam.variables | visible_gpus(gpu_ids) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    children = [Child(Prober, variables) for _ in calls]
    try:
        answers = [child.call(method, *arguments) for child, arguments in zip(children, calls, strict=True)]
        for answer in concurrent.futures.as_completed(answers, exam.timeout_s):
            result = answer.result()
            if isinstance(result, str):
                raise ProbeFailed(result)
            if isinstance(result, Probe) and result.replay_problem:
                return result  # The other ranks may wait for this one for ever.
        return answers[-1].result()
    except TimeoutError:
        raise ProbeFailed(f"no answer within {exam.timeout_s:.0f} s") from None
    except ChildDied as death:
        raise ProbeFailed(f"the worker was lost ({death})") from None
    finally:
        for child in children:
            child.kill()


def probe_engine(exam: Examination, backend: str, on_gpu: bool, options: dict[str, Any], tp: int = 1) -> Probe:
    fields = _LLAMA | (_ON_A_GPU if on_gpu else _ON_A_CPU)
    target = Target(
        name="probe",
        model="probe",
        backend=backend,
        tp=tp,
        engine=options,
        model_config=fields,
        inline_config=True,
        architecture=read_architecture(fields),
        cells=(_CELL,),
    )
    gpu_ids = exam.gpu_ids[:tp] if on_gpu else []
    with tempfile.TemporaryDirectory(prefix="helmeff-ranks-") as folder:
        first = Seat(device="cuda:0" if on_gpu else "cpu", meeting_file=f"{folder}/ranks")
        if target.one_process:
            calls = [(target, first, gpu_ids)]
        else:
            seats = [replace(first, rank=rank, device=f"cuda:{rank}" if on_gpu else "cpu") for rank in range(tp)]
            calls = [(target, seat, gpu_ids[seat.rank : seat.rank + 1]) for seat in seats]
        probe: Probe = ask(exam, "engine", list(calls), gpu_ids)
    return probe
