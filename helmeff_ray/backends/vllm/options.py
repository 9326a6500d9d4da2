"""What vLLM is started with. Nothing here follows the grid, or a cell's time would depend on the other cells."""

from typing import Any

from helmeff_ray.backends.model_files import model_folder
from helmeff_ray.backends.protocol import Seat
from helmeff_ray.targets.architecture import context_limit
from helmeff_ray.targets.target import Target

# vLLM's own defaults for these two depend on the GPU, which would make times differ for a reason that is not the GPU.
_TOKENS_PER_STEP = 8192
_SEQUENCES = 256
# Without a graph, a prefill takes the host's time: 44 ms for 256 tokens of Llama 3.1 8B on an H200, against 11 to
# 21 ms. This covers HELM's grid. Beyond it the GPU takes longer than the host, for all but the smallest models.
GRAPHED_PREFILL_TOKENS = 2048
# A prefill is padded to the next of these. From 256 tokens on, that adds under 3%; vLLM's own sizes add up to 25%.
PREFILL_GRAPH_SIZES = (
    *(1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, 256, 32)),
    *(*range(256, 512, 8), *range(512, 1056, 16), *range(1056, GRAPHED_PREFILL_TOKENS + 1, 32)),
)
# The model's own context, or as much of it as the KV cache holds.
_LONGEST_THAT_FITS = -1
# What vLLM takes for the context of a model whose config states none.
_ASSUMED_CONTEXT_TOKENS = 2048
# Any of these in `engine.compilation_config` means that the user chooses which prefills have graphs.
_GRAPH_SIZE_OPTIONS = {
    "max_prefill_cudagraph_capture_tokens",
    "prefill_cudagraph_capture_token_sizes",
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
}
_LEAST_SEQUENCES_FOR_A_GRID = 8


def engine_variables(target: Target) -> dict[str, str]:
    """The environment of the engine's process. vLLM hands it on to every rank, on other nodes too."""
    routing = target.expert_routing
    return {"VLLM_NO_USAGE_STATS": "1"} | ({"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": routing} if routing else {})


def model_options(target: Target, seat: Seat) -> dict[str, Any]:
    """The model, its weights and its layout. Every limit of the scheduler is left to vLLM."""
    pretrained = target.weights == "pretrained"
    folder = model_folder(target)
    options = {
        # On several nodes each one looks the weights up in its own cache.
        "model": target.id if pretrained and seat.nodes > 1 else str(folder),
        "load_format": "auto" if pretrained else "dummy",
        "dtype": target.dtype,
        "tensor_parallel_size": target.tp,
        "pipeline_parallel_size": target.pp,
        # If this is not set, vLLM chooses "ray" inside any placement group.
        "distributed_executor_backend": "mp" if target.ranks > 1 else "uni",
        "max_model_len": _max_model_len(target),
        # The model's own generation_config.json could change sampling or cap the output.
        "generation_config": "vllm",
        "seed": seat.seed,
    }
    if target.engine.get("cuda_graphs") is False:
        options["enforce_eager"] = True
    return options


def engine_options(target: Target, seat: Seat) -> dict[str, Any]:
    """The options of the in-process engine."""
    options = model_options(target, seat) | {"skip_tokenizer_init": True, "enable_prefix_caching": False}
    if seat.nodes > 1:
        options["distributed_executor_backend"] = "ray"
    if target.begun_with.get("sized_for") != "grid":
        return options | with_fixed_limits(target)
    # The stored trials ran with limits cut to the grid, so the rest must too.
    grid_limits = {
        "max_num_batched_tokens": _TOKENS_PER_STEP,
        "max_model_len": target.longest_sequence,
        "max_num_seqs": max(_LEAST_SEQUENCES_FOR_A_GRID, *(cell.sequences for cell in target.cells)),
    }
    return options | grid_limits | target.options_for_engine


def with_fixed_limits(target: Target) -> dict[str, Any]:
    """The user's options, over scheduler limits and graph sizes that are the same on every GPU."""
    sequences = max(cell.sequences for cell in target.cells)
    # A power of two, so that a larger batch adds graphs and moves none.
    limits = {"max_num_batched_tokens": _TOKENS_PER_STEP, "max_num_seqs": max(_SEQUENCES, _power_of_two(sequences))}
    options = limits | target.options_for_engine
    return options | {"compilation_config": _with_graphed_prefill(target, options)}


def _power_of_two(least: int) -> int:
    return 2 ** (least - 1).bit_length()


def _max_model_len(target: Target) -> int | None:
    if context_limit(target.model_config) or (target.anatomy and target.anatomy.context_tokens):
        return _LONGEST_THAT_FITS
    # vLLM refuses -1 where the config states no context, as BLOOM's does not, but takes any length.
    if target.context_tokens or target.longest_sequence > _ASSUMED_CONTEXT_TOKENS:
        return target.context_tokens or _power_of_two(target.longest_sequence)
    return None


def _with_graphed_prefill(target: Target, options: dict[str, Any]) -> dict[str, Any]:
    compilation = options.get("compilation_config") or {}
    if isinstance(compilation, int):  # vLLM takes a number as short for the compilation mode.
        compilation = {"mode": compilation}
    if compilation.keys() & _GRAPH_SIZE_OPTIONS:
        return compilation
    if target.predates("prefill_graphs"):
        return compilation | {"max_prefill_cudagraph_capture_tokens": GRAPHED_PREFILL_TOKENS}
    step_tokens = options["max_num_batched_tokens"]
    largest = min(step_tokens, GRAPHED_PREFILL_TOKENS) if type(step_tokens) is int else GRAPHED_PREFILL_TOKENS
    sizes = [*(size for size in PREFILL_GRAPH_SIZES if size < largest), largest]
    return compilation | {"prefill_cudagraph_capture_token_sizes": sizes}
