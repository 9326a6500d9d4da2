"""A small physical model of one hardware and software stack, for any decoder-only architecture.

A forward pass costs, for each layer, the longer of the host's time to launch it and the device's time to run it.
The device is bound by memory or by arithmetic, and adds attention, element-wise work and communication.
docs/estimates.md lists the constants.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.targets.anatomy import Anatomy
from helmeff_ray.targets.architecture import Architecture
from helmeff_ray.targets.gpus import Gpu
from helmeff_ray.targets.memory import bytes_per_value

# How sharply a maximum turns its corner; both are judgements. Memory and arithmetic overlap only in part, while
# the host's launches hide almost wholly behind the device, or it behind them.
_ROOFLINE_SHARPNESS = 3
_LAUNCH_SHARPNESS = 12
# One after attention, and one after the MLP.
_ALL_REDUCES_PER_LAYER = 2
# Tensor cores want rows that are a multiple of this, says NVIDIA's guide to matrix multiplication.
_ALIGNMENT_BYTES = 16
# A vector unit does two 16-bit operations in the time of one in float32.
_HALVES_PER_FLOAT32 = 2


class Stack(NamedTuple):
    """Seconds, bytes a second and operations a second, for one device."""

    bandwidth: float
    flops: float
    # The host's time to launch one layer, and what tensor parallelism adds to it.
    launch_s: float
    launch_parallel_s: float
    # The device's least time for a layer's kernels, however little they do.
    kernels_s: float
    # Once per layer and request, to set up its cache.
    setup_s: float
    # Once per pass; per sequence in it; and per sequence and entry of the vocabulary, for sampling.
    step_s: float
    sequence_s: float
    sampling_s: float
    # The host's work on each token of a prompt, such as copying it or turning it into text. No device hides it.
    prompt_token_s: float
    # Multiples of the least work possible. With one query a sequence, attention has little use for tensor cores.
    attention: float
    decode_attention: float
    cache_reads: float
    elementwise: float
    # What an MLP's products take on top, as a multiple, where their rows are not aligned.
    unaligned: float
    # The share of a prompt's positions that go through the output layer: some stacks compute all their logits.
    logits_share: float
    all_reduce_s: float
    link_bandwidth: float


def typical_stack(gpu: Gpu, dtype: str, graphs: bool) -> Stack:
    """A datasheet's roofline, at the shares of its peaks that engines usually reach.

    The values are judgements, of the order that the A100 logs and the H200 runs show. A calibration only starts
    from them.
    """
    tensor_core_gain = gpu.flops(dtype) / gpu.flops("float32")
    return Stack(
        bandwidth=0.75 * gpu.bandwidth,
        flops=0.6 * gpu.flops(dtype),
        # A replay is one launch for all layers, so next to nothing is left for each.
        launch_s=5e-6 if graphs else 8e-4,
        launch_parallel_s=5e-6 if graphs else 1e-4,
        # Ten or more kernels, of 2 or 3 microseconds each.
        kernels_s=3e-5,
        # An allocation, and a few kernels more.
        setup_s=1e-5,
        step_s=5e-4,
        sequence_s=3e-5,
        sampling_s=1e-9,
        # A few operations of Python.
        prompt_token_s=1e-6,
        attention=2.0,
        decode_attention=max(2.0, tensor_core_gain / _HALVES_PER_FLOAT32),
        cache_reads=1.5,
        elementwise=20.0,
        # Half the rate with tensor cores, and hardly a loss without.
        unaligned=1.0 if tensor_core_gain > 1 else 0.05,
        logits_share=0.2,
        all_reduce_s=2e-5,
        link_bandwidth=0.1 * gpu.bandwidth,
    )


class Sizes(NamedTuple):
    """An architecture in a layout and dtype. Each field is a number, or an array with one entry per request."""

    layers: Any
    hidden: Any
    vocabulary: Any
    # The parameters of one layer's attention, and of one of its experts.
    attention_parameters: Any
    expert_parameters: Any
    experts: Any
    active_experts: Any
    query_width: Any
    # Over all ranks. Ranks beyond the key-value heads hold copies.
    cache_width: Any
    tp: Any
    value_bytes: Any
    # The widths of an MLP's two or three matrices together.
    mlp_width: Any
    # The share of the cache that is in layers with a sliding window, and that window.
    windowed_share: Any = 0.0
    window: Any = 0.0
    # What quantization leaves of the weights' bytes. Its effect on arithmetic is not modelled.
    weight_share: Any = 1.0

    def _attended(self, context: Floats | float) -> Floats:
        return context + self.windowed_share * (np.minimum(context, self.window) - context)

    def weight_bytes(self, tokens: Floats | float = 1.0) -> Floats:
        """What one layer reads for a pass over this many tokens, which reach only some of the experts."""
        reached = self.experts * (1 - (1 - self.active_experts / self.experts) ** np.asarray(tokens))
        return (self.attention_parameters + reached * self.expert_parameters) * self.value_bytes * self.weight_share

    @property
    def flops_per_token(self) -> float:
        """The FLOPs in one layer, without attention over the context."""
        return 2.0 * (self.attention_parameters + self.active_experts * self.expert_parameters)

    def attention_flops(self, tokens: Floats, context: Floats) -> Floats:
        return 4.0 * tokens * self._attended(context) * self.query_width

    def cache_bytes(self, context: Floats | float) -> Floats:
        """The bytes of KV cache for one layer and one sequence."""
        return 2.0 * self._attended(context) * self.cache_width * self.value_bytes


def missing_term(anatomy: Anatomy) -> str | None:
    """What the model has that this physical model cannot describe."""
    shape, cache = anatomy.shape, anatomy.cache
    if anatomy.state_bytes:
        return "state-space or linear-attention layers"
    if shape is None or not cache:
        return "a cache of its own kind"
    if shape.encoder_layers:
        return "an encoder"
    if shape.kv_heads > 1 and all(tensors.heads == 1 for tensors in cache):
        return "latent attention"
    return None


@dataclass(frozen=True)
class Deployment:
    shape: Architecture
    tp: int
    dtype: str
    # None where the run does not record it, as for an imported log. The architecture is then taken to be plain.
    anatomy: Anatomy | None = None

    @property
    def parameters(self) -> int:
        return (self.anatomy or self.shape).parameters

    @cached_property
    def sizes(self) -> Sizes:
        shape = (self.anatomy and self.anatomy.shape) or self.shape
        shared = {name: float(getattr(shape, name)) for name in Sizes._fields if hasattr(shape, name)}
        plain = Sizes(
            query_width=shape.heads * shape.head_size,
            cache_width=max(shape.kv_heads, self.tp) * shape.head_size,
            tp=self.tp,
            value_bytes=bytes_per_value(self.dtype),
            mlp_width=shape.expert_parameters / shape.hidden,
            **shared,
        )
        return _as_built(plain, self.anatomy) if self.anatomy else plain


def _as_built(plain: Sizes, anatomy: Anatomy) -> Sizes:
    """An average layer. Shared experts and dense layers count with attention, since every token passes them."""
    in_experts = anatomy.expert_parameters / plain.layers or plain.expert_parameters
    sizes = plain._replace(
        attention_parameters=anatomy.matrix_parameters / plain.layers - in_experts,
        expert_parameters=in_experts / anatomy.experts,
        experts=float(anatomy.experts),
        active_experts=float(anatomy.active_experts),
    )
    if not anatomy.cache:
        return sizes
    widths = [tensors.values(1, plain.tp) * plain.tp for tensors in anatomy.cache]
    windowed = sum(width for width, tensors in zip(widths, anatomy.cache, strict=True) if tensors.window)
    return sizes._replace(
        cache_width=sum(widths) / 2 / plain.layers,
        windowed_share=windowed / sum(widths),
        window=float(max(tensors.window or 0 for tensors in anatomy.cache)),
    )


def _longer(first: Floats | float, second: Floats | float, sharpness: float) -> Floats:
    """A maximum with a rounded corner: near it, neither cost hides the other fully."""
    return np.asarray((first**sharpness + second**sharpness) ** (1 / sharpness))


def unaligned_flops(model: Sizes) -> Floats:
    """A token's operations in one layer's MLP, if a rank's share of its width is not aligned; else 0."""
    # Adding the widths up lets off a plain MLP which is aligned to 8 bytes.
    row_bytes = model.mlp_width / model.tp * model.value_bytes
    return np.where(row_bytes % _ALIGNMENT_BYTES, 2.0 * model.active_experts * model.expert_parameters, 0.0)


def _pass_s(stack: Stack, model: Sizes, sequences: Floats, new: Floats, context: Floats) -> Floats:
    tp, size = model.tp, model.value_bytes
    bandwidth, flops, tokens = stack.bandwidth * tp, stack.flops * tp, sequences * new
    activations = tokens * model.hidden * size
    weights_s = model.weight_bytes(tokens) / bandwidth
    products_s = tokens * (model.flops_per_token + stack.unaligned * unaligned_flops(model)) / flops
    ring_bytes = 2 * (tp - 1) / tp * activations
    all_reduce_s = (tp > 1) * (stack.all_reduce_s + ring_bytes / stack.link_bandwidth)
    device_s = (
        stack.kernels_s
        + _longer(weights_s, products_s, _ROOFLINE_SHARPNESS)
        + stack.attention * model.attention_flops(tokens, context) / flops
        + stack.cache_reads * sequences * model.cache_bytes(context) / bandwidth
        + stack.elementwise * activations / stack.bandwidth
        + _ALL_REDUCES_PER_LAYER * all_reduce_s
    )
    layer_s = _longer(stack.launch_s + stack.launch_parallel_s * (tp > 1), device_s, _LAUNCH_SHARPNESS)
    head = model.vocabulary * model.hidden
    logits = sequences * (1 + stack.logits_share * (new - 1))
    head_s = _longer(head * size / bandwidth, 2 * head * logits / flops, _ROOFLINE_SHARPNESS)
    sampling_s = sequences * (stack.sequence_s + stack.sampling_s * model.vocabulary)
    return model.layers * layer_s + head_s + stack.step_s + sampling_s


def runtime_s(stack: Stack, model: Sizes, prompt: Floats, output: Floats, sequences: Floats) -> Floats:
    """Pipeline stages take their turns, so they change the memory needed and not the time."""
    before_s = stack.setup_s * model.layers + stack.prompt_token_s * sequences * prompt
    decode = stack._replace(attention=stack.decode_attention)
    prefill_s = _pass_s(stack, model, sequences, new=prompt, context=prompt / 2)
    step_s = _pass_s(decode, model, sequences, new=np.ones(len(prompt)), context=prompt + output / 2)
    return before_s + prefill_s + np.maximum(output - 1, 0) * step_s
