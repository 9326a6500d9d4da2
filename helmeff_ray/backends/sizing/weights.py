"""Sorts a built model's weights by layer, by how tensor parallelism splits them, and by their quantized format."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from helmeff_ray.errors import describe
from helmeff_ray.targets.anatomy import CacheTensors, LayerKind, Matrices, Unsizable
from helmeff_ray.targets.quantization import Checkpoint, quantization_of

# The last matrix of an attention block or an MLP is split by its inputs, and the others by their outputs.
_SPLIT_BY_INPUTS = {
    "o_proj", "out_proj", "o_b_proj", "o", "dense", "c_proj", "down_proj", "dense_4h_to_h", "fc2", "fc_out", "wo", "w2",
    "output_linear",
}  # fmt: skip
# vLLM copies these to every rank: the down-projections of latent attention and latent experts, and sparse indexers.
_COPIED = {"q_a_proj", "kv_a_proj_with_mqa", "indexer", "fc1_latent_proj", "fc2_latent_proj"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_MLPS = {"mlp", "feed_forward", "ffn", "shared_mlp", "block_sparse_moe", "up_proj", "down_proj", "fc1", "fc2"}


class LayerCache(NamedTuple):
    tensors: list[CacheTensors]
    state_bytes: int


def counted(tensors: Iterable[CacheTensors]) -> tuple[CacheTensors, ...]:
    return tuple(replace(one, count=count) for one, count in Counter(tensors).items())


class Weights:
    def __init__(self, model: Any, layers: int, fields: Mapping[str, Any]) -> None:
        config, output = model.config, model.get_output_embeddings()
        self._model, self._layers = model, layers
        self.experts = 1
        # By layer: the name of each matrix, with what it is; and the number of other parameters.
        self._matrices: dict[int, dict[str, Matrices]] = defaultdict(dict)
        self._others = Counter[int]()
        self.embedding_parameters = 0
        embeddings = model.get_input_embeddings().weight
        self.tied_head = output.weight is embeddings if output else bool(getattr(config, "tie_word_embeddings", False))
        head_size = (output.weight if output else embeddings).numel()
        self.head = Matrices("head", head_size, "outputs", config.vocab_size)
        self.parameters = model.num_parameters() + (0 if output or self.tied_head else head_size)
        for name, weight in model.named_parameters():
            if self.tied_head or not output or weight is not output.weight:
                self._sort(name, weight)
        self.unknown_formats: str | None = None
        if own := quantization_of(fields):
            try:
                self._quantize(Checkpoint(own, fields.get("expert_dtype")))
            except Unsizable as error:
                self.unknown_formats = str(error)
            except (AttributeError, TypeError, ValueError, re.error) as error:
                self.unknown_formats = f"its quantization config is malformed ({describe(error, 120)})"

    def _sort(self, name: str, weight: torch.Tensor) -> None:
        index = next((int(part) for part in name.split(".") if part.isdigit()), None)
        if index is None:
            self.embedding_parameters += weight.numel()
            return
        # An encoder may be deeper than its decoder.
        layer, module = min(index, self._layers - 1), self._model.get_submodule(name.rpartition(".")[0])
        if weight.ndim < 2 or name.endswith("bias") or isinstance(module, torch.nn.Embedding | torch.nn.Conv1d):
            self._others[layer] += weight.numel()
        else:
            name = name.removesuffix(".weight")
            self._matrices[layer][name] = self._described(name, module, weight)

    def _described(self, name: str, module: torch.nn.Module, weight: torch.Tensor) -> Matrices:
        parts = name.split(".")
        outputs, inputs = weight.shape[-2:]
        by_inputs, hidden = parts[-1] in _SPLIT_BY_INPUTS, self._model.config.hidden_size
        width = inputs if by_inputs else outputs
        if not isinstance(module, torch.nn.Linear) and hidden in (outputs, inputs):  # It may be stored transposed.
            width = outputs * inputs // hidden
        if parts[-1] == "gate_up_proj":
            width //= 2
        found = Matrices("attention", weight.numel(), "inputs" if by_inputs else "outputs", width)
        if "experts" in parts[:-1]:
            # The experts are one tensor, or a list of modules.
            owner = self._model.get_submodule(name.partition(".experts.")[0] + ".experts") if weight.ndim == 2 else None
            self.experts = max(self.experts, len(weight) if owner is None else len(list(owner.children())))
            return replace(found, part="experts")
        if _ROUTERS & set(parts):
            return replace(found, part="router", most_slices=1)
        if _COPIED & set(parts):
            return replace(found, most_slices=1)
        if _MLPS & set(parts):
            return replace(found, part="mlp")
        attention = self._model.get_submodule(name.rpartition(".")[0])
        if parts[-1] in ("k_proj", "v_proj") and hasattr(attention, "k_proj") and hasattr(attention, "head_dim"):
            return replace(found, most_slices=max(1, len(attention.k_proj.weight) // attention.head_dim))
        return found

    def _quantize(self, checkpoint: Checkpoint) -> None:
        for matrices in self._matrices.values():
            for name, one in matrices.items():
                if one.part != "router":
                    matrices[name] = replace(one, format=checkpoint.format_of(name, one.part == "experts"))
        if not self.tied_head:
            self.head = replace(self.head, format=checkpoint.format_of_head())
        if checkpoint.lists_modules and not any(one.format for own in self._matrices.values() for one in own.values()):
            raise Unsizable("its quantization config names none of the modules that transformers builds")

    def layer_kinds(self, caches: Sequence[LayerCache]) -> tuple[LayerKind, ...]:
        indices = defaultdict(list)
        for layer in range(self._layers):
            sizes = Counter[Matrices]()
            for one in self._matrices[layer].values():
                sizes[replace(one, parameters=0)] += one.parameters
            own = caches[layer:] if layer == self._layers - 1 else caches[layer : layer + 1]
            kind = LayerKind(
                indices=(),
                matrices=tuple(replace(one, parameters=size) for one, size in sizes.items()),
                other_parameters=self._others[layer],
                cache=counted(tensors for cache in own for tensors in cache.tensors),
                state_bytes=sum(cache.state_bytes for cache in own),
            )
            indices[kind].append(layer)
        return tuple(replace(kind, indices=tuple(layers)) for kind, layers in indices.items())
