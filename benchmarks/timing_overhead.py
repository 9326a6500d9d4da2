"""Recorded runtime against the same engine timed in a plain loop, turn and turn about in one process.

python -m benchmarks.timing_overhead model=distilgpt2 [model.distilgpt2.backend=vllm]
"""

import statistics
import sys
import time

import torch

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.backends.machine import this_machine
from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.worker import Worker
from helmeff_ray.targets.assets.texts import load_text
from helmeff_ray.targets.cells import Trial
from helmeff_ray.targets.load_config import load_config

# The plain loops are eager, so ours is too.
EAGER = ["engine.cuda_graphs=false"]


def local_worker(target, config):
    if this_machine().gpu:
        return Worker(target, Seat("cuda:0", threads=8, seed=config.seed), load_text(config.prompts), ["0"])
    return Worker(target, Seat(seed=config.seed), load_text(config.prompts), [])


def plain_vllm(backend, prompt, count):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    backend.llm.generate([{"prompt_token_ids": prompt[0].tolist()}], sampling, use_tqdm=False)


def plain_transformers(backend, prompt, count):
    from transformers import DynamicCache

    cache = {backend._cache_name: DynamicCache(config=backend.model.config)}
    for _ in range(count):
        prompt = backend.model(prompt, use_cache=True, logits_to_keep=1, **cache).logits[:, -1].argmax(-1, True)


def plain_megatron(backend, prompt, count):
    from megatron.core.inference.contexts import StaticInferenceContext

    context = StaticInferenceContext(1, prompt.shape[1] + count)
    for _ in range(count):
        start, length = context.sequence_len_offset, prompt.shape[1]
        positions = torch.arange(start, start + length, device=prompt.device)[None]
        logits = backend.model(prompt, positions, None, inference_context=context, runtime_gather_output=True)
        context.sequence_len_offset += length
        context.enable_decode_mode()
        prompt = logits[:, -1].argmax(-1, True)


def main(overrides):
    config = load_config(["grid.prompt_tokens=64", "grid.output_tokens=8", "sampling.repeats=60", *EAGER, *overrides])
    (target,) = targets_of(config)
    worker = local_worker(target, config)
    plain = {"vllm": plain_vllm, "transformers": plain_transformers, "megatron": plain_megatron}[target.backend]
    on_gpu = torch.cuda.is_available()
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    for cell in target.cells:
        prompt = torch.randint(300, (1, cell.prompt_tokens), device="cuda" if on_gpu else "cpu")
        pairs = []
        for serial in range(config.sampling.repeats + 2):
            recorded = worker.measure([Trial(cell, 0, serial)]).rows[0].runtime_s
            with torch.inference_mode():
                wait()
                began = time.perf_counter()
                plain(worker.backend, prompt, cell.output_tokens)
                wait()
                pairs.append((recorded, time.perf_counter() - began))
        ratio = statistics.median(ours / theirs for ours, theirs in pairs[2:])
        print(
            f"{target.name} on {target.backend}, {cell}: recorded / plain loop = {ratio:.3f} (target 0.98 to 1.02); "
            f"{statistics.median(ours for ours, _ in pairs[2:]) * 1000:.1f} ms on {worker.loaded().device}"
        )
    worker.close()


if __name__ == "__main__":
    main(sys.argv[1:])
