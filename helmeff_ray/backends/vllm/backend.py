"""vLLM's engine, stepped in this process: token ids in, exact lengths out."""

import itertools
import os
import time

import torch

from helmeff_ray.backends.model_files import revision_of
from helmeff_ray.backends.protocol import Engine, Generation, Seat
from helmeff_ray.backends.servers.hooks.helmeff_vllm import settings_of
from helmeff_ray.backends.vllm import unrecorded_kernels
from helmeff_ray.backends.vllm.kv_cache import KvCache
from helmeff_ray.backends.vllm.options import engine_options, engine_variables
from helmeff_ray.errors import InputError
from helmeff_ray.targets.target import Target


class VllmBackend:
    def __init__(self, target: Target, seat: Seat) -> None:
        os.environ.update(engine_variables(target))
        # With the scheduler in another process, a batch's first request could start before its last is queued.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ.setdefault("VLLM_HOST_IP", seat.master_host)
        torch.set_num_threads(seat.threads)
        import vllm
        from vllm.platforms import current_platform

        if not current_platform.device_type or (seat.device == "cpu") != current_platform.is_cpu():
            raise InputError(f"this build of vLLM cannot run on {seat.device}; without a GPU, use backend=transformers")
        self._target = target
        self.llm = vllm.LLM(**engine_options(target, seat))
        self._request_ids = itertools.count()
        self._cache = KvCache.of(self.llm.llm_engine)

    def describe(self) -> Engine:
        import transformers
        import vllm
        from vllm.platforms import current_platform

        config = self.llm.llm_engine.vllm_config
        compilation = config.compilation_config
        found = settings_of(config)
        settings = found | {"sized_for": "deployment", "revision": revision_of(self._target)}
        if self._target.begun_with.get("sized_for") == "grid":
            settings |= {"sized_for": "grid", "graphed_prefill_tokens": None}
        # The tests' CPU platform declares itself through this attribute.
        caveat = type(current_platform).__dict__.get("timing_caveat")
        return Engine(
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            versions={
                "torch": str(torch.__version__),
                "vllm": vllm.__version__,
                "transformers": transformers.__version__,
            },
            settings=self._target.as_first_recorded(settings),
            caveat=caveat or unrecorded_kernels(self._target, found),
            sizes={
                "kv_cache_bytes": self._cache.size_bytes,
                "max_model_len": self._cache.longest_sequence,
                "max_num_seqs": self._cache.most_sequences,
                "graphed_prefill_tokens": found["graphed_prefill_tokens"],
                "graphed_sequences": compilation.max_decode_cudagraph_capture_requests if found["cuda_graphs"] else 0,
            },
        )

    def generate(self, prompts: list[list[int]], output_tokens: int, completions: int) -> Generation:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._cache.require_room(len(prompts) * completions, len(prompts[0]) + output_tokens)
        engine = self.llm.llm_engine
        sampling = SamplingParams(
            n=completions,
            temperature=1.0 if completions > 1 else 0.0,  # vLLM refuses several greedy completions.
            max_tokens=output_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        inputs = engine.renderer.render_cmpl([{"prompt_token_ids": prompt} for prompt in prompts])
        requests = {str(next(self._request_ids)): rendered for rendered in inputs}
        steps = []

        start = time.perf_counter()
        for request_id, rendered in requests.items():
            engine.add_request(request_id, rendered, sampling)
        while engine.has_unfinished_requests():
            steps.append((engine.step(), time.perf_counter()))
        runtime = time.perf_counter() - start

        tokens: dict[tuple[str, int], list[int]] = {(key, n): [] for key in requests for n in range(completions)}
        token_times: list[float] = []
        prompt_tokens = 0
        for outputs, now in steps:
            for output in outputs:
                prompt_tokens = len(output.prompt_token_ids)
                for completion in output.outputs:
                    tokens[output.request_id, completion.index] += completion.token_ids
            token_times += [now - start] * (min(map(len, tokens.values())) - len(token_times))
        return Generation(runtime, token_times, list(tokens.values()), prompt_tokens)

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
