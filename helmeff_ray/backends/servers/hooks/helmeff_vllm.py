"""The settings that vLLM really took, and the middleware through which `vllm serve` reports them."""

import hmac
import os
from typing import Any

SETTINGS_ROUTE = "/helmeff/settings"


def settings_of(config: Any) -> dict[str, Any]:
    """The `Engine.settings` of a resolved `VllmConfig`, in this process's environment."""
    from vllm import envs
    from vllm.platforms import current_platform

    compilation = config.compilation_config
    graph_mode = str(compilation.cudagraph_mode)
    has_graphs = graph_mode != "NONE" and not current_platform.is_cpu()
    prefill_sizes = []
    # In FULL_DECODE_ONLY mode, vLLM keeps the sizes of prefill graphs that it never records.
    if has_graphs and graph_mode != "FULL_DECODE_ONLY":
        # A server's own Python may have an earlier vLLM, with one list for prefill and decode.
        shared_sizes = compilation.cudagraph_capture_sizes
        prefill_sizes = getattr(compilation, "prefill_cudagraph_capture_token_sizes", shared_sizes)
    routing = envs.VLLM_MOE_ROUTING_SIMULATION_STRATEGY
    return {
        "platform": type(current_platform).__name__,
        "executor": config.parallel_config.distributed_executor_backend,
        "cuda_graphs": has_graphs,
        "cuda_graph_mode": graph_mode,
        "graphed_prefill_tokens": max(prefill_sizes, default=0),
        "prefill_graphs": len(prefill_sizes),
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "chunked_prefill": config.scheduler_config.enable_chunked_prefill,
        "async_scheduling": config.scheduler_config.async_scheduling,
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "quantization": config.model_config.quantization,
        "expert_routing": routing if routing and config.model_config.is_moe else None,
    } | _compiled_kernels(current_platform)


def _compiled_kernels(platform: Any) -> dict[str, str]:
    """vLLM compiles these on the node, and silently uses other kernels where nvcc or ninja is missing."""
    from vllm.utils.deep_gemm import is_deep_gemm_supported
    from vllm.utils.flashinfer import has_flashinfer

    kernels = {"flashinfer": "unsupported", "deep_gemm": "unsupported"}
    if platform.is_cuda():
        kernels["flashinfer"] = "on" if has_flashinfer() else "off"
        if platform.support_deep_gemm():
            kernels["deep_gemm"] = "on" if is_deep_gemm_supported() else "off"
    return kernels


class Middleware:
    """Requires the key on every route, since vLLM's own check leaves out /invocations, /tokenize and others."""

    def __init__(self, app: Any) -> None:
        self._app, self._authorization = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        await self._handler_of(scope)(scope, receive, send)

    def _handler_of(self, scope: dict[str, Any]) -> Any:
        from starlette.responses import JSONResponse

        if scope["type"] == "lifespan":
            return self._app
        if not hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._authorization):
            return JSONResponse({"error": "Unauthorized"}, status_code=401)
        if scope["path"] != SETTINGS_ROUTE:
            return self._app
        config = scope["app"].state.vllm_config
        return JSONResponse(settings_of(config) | {"max_num_seqs": config.scheduler_config.max_num_seqs})
