import sys

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TestCpuPlatform(CpuPlatform):
    timing_caveat = "vLLM's kernels were replaced by a test-only CPU plugin; these are not vLLM's timings"
    # So that vLLM's Ray executor takes a cluster's logical GPUs.
    ray_device_key = "GPU"

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86 vLLM asks for triton-cpu.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode  # Importing it asks for the platform.

        print(f"timing caveat: {cls.timing_caveat}", file=sys.stderr)  # For a sweep that serves it.
        # By default it would claim most of the machine's memory, once per rank.
        vllm_config.cache_config.kv_cache_memory_bytes = vllm_config.cache_config.kv_cache_memory_bytes or 128 << 20
        # Otherwise its warm-up calls kernels that nothing else needs.
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.model_config.enforce_eager = True
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # As on a GPU, a single rank stays in the engine's process. Another one would import vLLM again.
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
