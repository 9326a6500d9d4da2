"""Real engines in child processes, with no Ray: they change global state, and ranks need a process each."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.worker import Worker
from helmeff_ray.config.schema import Config, Prompts
from helmeff_ray.targets.assets.texts import load_text

GPT = {"model_type": "gpt2", "n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 500, "n_positions": 128}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 352,
    "vocab_size": 500,
    "max_position_embeddings": 128,
}
T5 = {"model_type": "t5", "num_layers": 2, "d_model": 64, "num_heads": 2, "d_kv": 32, "d_ff": 128, "vocab_size": 500}

_CHILDREN = multiprocessing.get_context("forkserver")
_CHILDREN.set_forkserver_preload(["torch", "transformers.modeling_utils"])
_worker = None


def make_target(grid=None, **model):
    grid = grid or {"prompt_tokens": 64, "output_tokens": 32, "batch_size": 2, "completions": 3}
    (target,) = targets_of(Config.model_validate({"sweep": "test", "model": {"m": model}, "grid": grid}))
    assert target.error is None, target.error
    return target


def vllm_cpu_environment():
    from helmeff_vllm_cpu import ENVIRONMENT

    return ENVIRONMENT


def _load(target, device, rank, port, variables):
    global _worker
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 and target.ranks > 1 else None
    seat = Seat(device=device, rank=rank, master_port=port, master_socket=listener)
    _worker = Worker(target, seat, load_text(Prompts()), [] if device == "cpu" else ["0"])


def _apply(function, arguments):
    return function(_worker, *arguments)


def _generate(worker, *request):
    return worker.backend.generate(*request)


class Ranks:
    def __init__(self, target, device="cpu"):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        variables = vllm_cpu_environment() if target.backend == "vllm" and device == "cpu" else {}
        self._pools = [ProcessPoolExecutor(1, _CHILDREN) for _ in range(1 if target.one_process else target.ranks)]
        loads = [pool.submit(_load, target, device, rank, port, variables) for rank, pool in enumerate(self._pools)]
        for load in loads:
            load.result()

    def call(self, function, *arguments):
        """`function(worker, *arguments)` on every rank; the last rank's answer."""
        return [call.result() for call in [pool.submit(_apply, function, arguments) for pool in self._pools]][-1]

    def generate(self, prompts, output_tokens, completions=1):
        return self.call(_generate, prompts, output_tokens, completions)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call(Worker.close)
        for pool in self._pools:
            pool.shutdown()
