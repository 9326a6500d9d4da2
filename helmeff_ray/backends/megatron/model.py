"""Build this rank's part of a GPTModel from a target's architecture."""

import functools
from enum import StrEnum
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from torch.nn import functional

from helmeff_ray.targets.target import Target

_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
_ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": functional.relu,
    "silu": functional.silu,
}
# Megatron's own rule, which keeps each rank's slice of the output layer aligned for the tensor cores.
_VOCABULARY_MULTIPLE = 128


class FusedAttention(torch.nn.Module):
    """Stands in for the core attention of a layer spec. Its tensors are [sequence, batch, heads, size]."""

    def __init__(self, config: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        if config.window_size or config.softmax_type != "vanilla":
            raise ValueError("without Transformer Engine, attention here has no window and a plain softmax")
        self._scale = softmax_scale

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        # A prompt is prefilled whole, and a decode step's one query sees every key.
        is_prefill = query.shape[2] > 1
        output = functional.scaled_dot_product_attention(
            query, key, value, is_causal=is_prefill, scale=self._scale, enable_gqa=True
        )
        return output.permute(2, 0, 1, 3).flatten(2)


class Layers(StrEnum):
    TRANSFORMER_ENGINE = "transformer_engine"
    FUSED_ATTENTION = "local (fused attention)"
    # Only for a run that began with them. They write to a buffer that moves, so they cannot be recorded.
    UNFUSED = "local (unfused)"


def layers_for(target: Target, on_gpu: bool) -> Layers:
    stored = target.begun_with.get("layers")
    has_transformer_engine = on_gpu and gpt_layer_specs.HAVE_TE and target.engine.get("transformer_engine", True)
    if has_transformer_engine and stored in (None, Layers.TRANSFORMER_ENGINE):
        return Layers.TRANSFORMER_ENGINE
    began_unfused = bool(target.begun_with) and stored != Layers.FUSED_ATTENTION
    return Layers.UNFUSED if began_unfused and not target.wants_graphs else Layers.FUSED_ATTENTION


def _layer_spec(layers: Layers, config: Any) -> Any:
    if layers is Layers.TRANSFORMER_ENGINE:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=config.normalization)
    if layers is Layers.FUSED_ATTENTION:
        spec.submodules.self_attention.submodules.core_attention = FusedAttention
    return spec


def build_model(target: Target, layers: Layers, on_gpu: bool) -> Any:
    shape, fields = target.architecture, target.model_config
    assert shape is not None
    dtype = getattr(torch, target.dtype)
    gpt_style = shape.model_type == "gpt2"
    activation = fields.get("activation_function", "gelu_new") if gpt_style else fields.get("hidden_act", "silu")
    options: dict[str, Any] = {
        "num_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_size,
        "ffn_hidden_size": shape.ffn,
        "gated_linear_unit": shape.gated_mlp,
        "activation_func": _ACTIVATIONS[activation],
        "normalization": "LayerNorm" if gpt_style else "RMSNorm",
        "layernorm_epsilon": fields.get("layer_norm_epsilon", 1e-5) if gpt_style else fields.get("rms_norm_eps", 1e-6),
        "add_bias_linear": gpt_style,
        "add_qkv_bias": shape.model_type == "qwen2",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "tensor_model_parallel_size": target.tp,
        "pipeline_model_parallel_size": target.pp,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "fp16": dtype == torch.float16,
        "bf16": dtype == torch.bfloat16,
        "use_cpu_initialization": not on_gpu,
        "inference_rng_tracker": True,
    }
    if spare := shape.layers % target.pp:
        options["num_layers_in_first_pipeline_stage"] = shape.layers // target.pp + spare
    options |= {key: value for key, value in target.options_for_engine.items() if key != "transformer_engine"}
    config = TransformerConfig(**options)
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    multiple = _VOCABULARY_MULTIPLE * target.tp
    model = GPTModel(
        config,
        _layer_spec(layers, config),
        vocab_size=-(-shape.vocabulary // multiple) * multiple,
        max_sequence_length=shape.learned_positions or target.longest_sequence,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=shape.tied_embeddings,
        position_embedding_type="learned_absolute" if gpt_style else "rope",
        rotary_base=rope.get("rope_theta", fields.get("rope_theta", 10_000)),
        rope_scaling=rope.get("rope_type") == "llama3",
        rope_scaling_factor=rope.get("factor", 8.0),
    )
    if not gpt_style:
        # Graphs read these tables by address, and Megatron would keep those of the last 32 lengths only.
        model.rotary_pos_emb.forward = functools.cache(model.rotary_pos_emb.forward)
    # Norms and position embeddings are plain torch modules, which start in float32 on the CPU.
    return model.to(device="cuda" if on_gpu else "cpu", dtype=dtype).eval()
