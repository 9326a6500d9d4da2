"""megatron-core's GPTModel, one process per rank."""

from collections.abc import Iterator

from helmeff_ray.targets.deployment import Deployment
from helmeff_ray.targets.parallelism import of_megatron
from helmeff_ray.targets.specs import EngineSpec, graphs_as_wanted

_FAMILIES = ("gpt2", "llama", "mistral", "qwen2")
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu")
_OWN_GRAPH_OPTIONS = {"cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph"}


def _option_problems(target: Deployment) -> Iterator[str]:
    for option in sorted(target.engine.keys() & _OWN_GRAPH_OPTIONS):
        if target.engine[option] not in (False, "none"):
            yield f"engine.{option} is Megatron's own way to CUDA graphs, which fails here; see engine.cuda_graphs"


def _model_problems(target: Deployment) -> Iterator[str]:
    fields, shape = target.model_config, target.architecture
    if shape is None or shape.model_type not in _FAMILIES:
        yield f"Megatron cannot represent model_type {fields.get('model_type')}, only {', '.join(_FAMILIES)}"
        return
    if shape.heads % shape.kv_heads:
        yield f"{shape.heads} heads do not divide into {shape.kv_heads} key-value heads"
    if shape.hidden % shape.heads:
        yield f"the hidden size {shape.hidden} does not divide by {shape.heads} heads"
    if shape.model_type == "gpt2" and not shape.learned_positions:
        yield "a GPT-style architecture needs max_position_embeddings"
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    activation = fields.get("activation_function", fields.get("hidden_act", "gelu"))
    unsupported = {
        f"the activation {activation}": activation not in _ACTIVATIONS,
        f"the rotary scaling {rope}": rope.get("rope_type", rope.get("type")) not in (None, "default", "llama3"),
        "sliding-window attention": fields.get("sliding_window") and fields.get("use_sliding_window", True),
        "biases in a Llama-style layer": fields.get("attention_bias") or fields.get("mlp_bias"),
        "cross-attention": fields.get("add_cross_attention"),
        "quantized weights": fields.get("quantization_config"),
    }
    yield from (f"Megatron cannot represent {feature}" for feature, used in unsupported.items() if used)


SPEC = EngineSpec(
    name="megatron",
    class_path=f"{__name__}.backend.MegatronBackend",
    extra="megatron",
    loads_models=True,
    random_weights_only=True,
    copies_kv_heads=False,
    option_problems=_option_problems,
    model_problems=_model_problems,
    parallelism=of_megatron,
    options_path="helmeff_ray.backends.engine_options:of_megatron",
    expected_settings=graphs_as_wanted,
    stack_settings=("cuda_graphs", "layers"),
    fast_path_settings=("layers",),
    # With this option, Megatron initializes whole matrices and then splits them among the ranks.
    same_weights_options={"use_cpu_initialization": True},
)
