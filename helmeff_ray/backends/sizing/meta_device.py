"""Builds a model on the meta device, where tensors have shapes and no values, and passes a few tokens through it."""

import contextlib
import copy
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from helmeff_ray.errors import describe
from helmeff_ray.sweep.anatomy import Anatomy, CacheTensors, Unsizable
from helmeff_ray.sweep.architecture import context_limit, read_architecture
from helmeff_ray.sweep.quantization import is_quantized, quantization_of

# A prime, so that no other dimension of a cache is taken for its length.
_TOKENS = 13
# Building takes about 20 ms a layer.
_MOST_LAYERS = 1024
# A config can name code to fetch in these.
_IMPLEMENTATION_FIELDS = ("attn_implementation", "_attn_implementation", "experts_implementation", "auto_map")


class _Matrix(NamedTuple):
    module: str
    parameters: int
    # How many experts it holds; 0 if every token passes through it.
    experts: int


def dissect(fields: Mapping[str, Any]) -> Anatomy:
    """Only transformers' own classes run. Raises Unsizable."""
    _require_own_class(fields)
    with _quietly(), torch.device("meta"):
        try:
            config = transformers.AutoConfig.for_model(**_harmless(fields))
            if not config.is_encoder_decoder:
                config = config.get_text_config(decoder=True)
            layers = int(config.num_hidden_layers)
            if not 1 <= layers <= _MOST_LAYERS:
                raise Unsizable(f"it has {layers:,} layers, and the limit is {_MOST_LAYERS:,}")
            model, head_parameters = _build(config)
        except Unsizable:
            raise
        except Exception as error:
            raise Unsizable(f"transformers cannot build it ({describe(error, 200)})") from error
        cache, state_bytes = _cache_of(model)
    matrices = list(_matrices(model))
    experts = max((matrix.experts for matrix in matrices), default=0) or 1
    own = quantization_of(fields)
    return Anatomy(
        layers=layers,
        parameters=model.num_parameters() + head_parameters,
        matrix_parameters=sum(matrix.parameters for matrix in matrices),
        expert_parameters=sum(matrix.parameters for matrix in matrices if matrix.experts),
        experts=experts,
        active_experts=_experts_per_token(model) if experts > 1 else 1,
        quantized_parameters=sum(
            matrix.parameters for matrix in matrices if own and is_quantized(own, matrix.module, matrix.experts > 0)
        ),
        cache=cache,
        state_bytes=state_bytes,
        shape=read_architecture(config.to_dict()),
        context_tokens=context_limit(config.to_dict()),
    )


def _require_own_class(fields: Mapping[str, Any]) -> None:
    classes = fields.get("architectures") or ()
    brings_code = fields.get("auto_map") and not all(hasattr(transformers, str(name)) for name in classes)
    if fields["model_type"] not in transformers.CONFIG_MAPPING or brings_code:
        raise Unsizable(f"transformers has no class for this {fields['model_type']}, and a model's own code is not run")


def _harmless(fields: Mapping[str, Any]) -> dict[str, Any]:
    left_out = (*_IMPLEMENTATION_FIELDS, "quantization_config")
    kept = {name: value for name, value in fields.items() if name not in left_out}
    return {name: _harmless(value) if isinstance(value, dict) else copy.deepcopy(value) for name, value in kept.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _build(config: Any) -> tuple[Any, int]:
    """The model, and the parameters of an output layer that it lacks."""
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "trust_remote_code": False}
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config, **options).eval(), 0
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval(), 0
    # The text part of some multimodal families has no class with an output layer.
    head = 0 if getattr(config, "tie_word_embeddings", False) else config.vocab_size * config.hidden_size
    return transformers.AutoModel.from_config(config, **options).eval(), head


def _matrices(model: Any) -> Iterator[_Matrix]:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding | torch.nn.Conv1d) or module is model.get_output_embeddings():
            continue
        parts = name.split(".")
        for weight in module.parameters(recurse=False):
            if "experts" not in parts:
                if weight.ndim > 1:
                    yield _Matrix(name, weight.numel(), experts=0)
            elif weight.ndim == 3:  # One tensor for all experts.
                yield _Matrix(name, weight.numel(), experts=len(weight))
            elif weight.ndim == 2 and parts[-1] != "experts":
                siblings = model.get_submodule(".".join(parts[: parts.index("experts") + 1])).children()
                yield _Matrix(name, weight.numel(), experts=len(list(siblings)))


def _experts_per_token(model: Any) -> int:
    counts = [getattr(module, "top_k", None) for module in model.modules()]
    counts += [getattr(model.config, name, None) for name in ("num_experts_per_tok", "top_k_experts")]
    found = next((count for count in counts if type(count) is int), None)
    if found is None:
        raise Unsizable("its config does not say how many experts a token reaches")
    return found


def _cache_of(model: Any) -> tuple[tuple[CacheTensors, ...] | None, int]:
    """What it keeps for each token, and the bytes that it keeps for a sequence."""
    tokens = torch.zeros(1, _TOKENS, dtype=torch.long)
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    try:
        with torch.no_grad():
            outputs = model(**inputs, use_cache=True)
        cache = next(value for value in outputs.values() if isinstance(value, transformers.Cache))
    except Exception:  # Some families read a value on the way, and a meta tensor has none.
        return None, 0
    kinds, state_bytes = Counter[tuple[int, int, int | None]](), 0
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        for name, tensor in _tensors_in(vars(layer)):
            if name in ("keys", "values"):
                _, heads, _, width = tensor.shape
                kinds[heads, width, getattr(layer, "sliding_window", None)] += 1
            elif tensor.numel() == 0:  # It begins to grow only later, as a compressed cache does.
                return None, 0
            elif _TOKENS in tensor.shape:
                kinds[1, tensor.numel() // _TOKENS, None] += 1
            else:
                state_bytes += tensor.numel() * tensor.element_size()
    return tuple(CacheTensors(count, *kind) for kind, count in kinds.items()), state_bytes


def _tensors_in(held: Mapping[Any, Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    for name, value in held.items():
        if isinstance(value, torch.Tensor) and value.ndim > 1:
            yield name, value
        elif isinstance(value, list | dict):
            yield from _tensors_in(value if isinstance(value, dict) else dict(enumerate(value)))
