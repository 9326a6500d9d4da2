"""Builds a model on the meta device, where tensors have shapes and no values, and passes a few tokens through it."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers

from helmeff_ray.backends.sizing.weights import LayerCache, Weights, counted
from helmeff_ray.errors import describe
from helmeff_ray.targets.anatomy import Anatomy, CacheTensors, Matrices, Unsizable
from helmeff_ray.targets.architecture import context_limit, read_architecture

# A prime, so that no other dimension of a cache is taken for its length.
_TOKENS = 13
# Building takes about 20 ms a layer.
_MOST_LAYERS = 1024
# These fields of a config can name code that transformers would download.
_IMPLEMENTATION_FIELDS = ("attn_implementation", "_attn_implementation", "experts_implementation", "auto_map")
_TEXT_CONFIG_FIELDS = ("text_config", "llm_config", "language_config")
_STATE_HEAD_FIELDS = (
    "linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "mamba_num_heads", "mamba_n_heads",
    "n_mamba_heads", "num_heads", "n_groups", "mamba_n_groups", "mamba_ngroups",
)  # fmt: skip


def dissect(fields: Mapping[str, Any]) -> Anatomy:
    """Only transformers' own classes run. Raises Unsizable."""
    known = _for_own_class(fields)
    if known is None:
        raise Unsizable(f"transformers has no class for this {fields['model_type']}, and a model's own code is not run")
    with _quietly(), torch.device("meta"):
        try:
            config = transformers.AutoConfig.for_model(**_harmless(known))
            if not config.is_encoder_decoder:
                config = config.get_text_config(decoder=True)
            layers = int(config.num_hidden_layers)
            if not 1 <= layers <= _MOST_LAYERS:
                raise Unsizable(f"it has {layers:,} layers, and the limit is {_MOST_LAYERS:,}")
            model = _build(config)
        except Unsizable:
            raise
        except Exception as error:
            raise Unsizable(f"transformers cannot build it ({describe(error, 200)})") from error
        caches = _caches_of(model)
    weights, settings = Weights(model, layers, fields), config.to_dict()
    kinds = weights.layer_kinds(caches or [])

    def in_matrices(wanted: Callable[[Matrices], object]) -> int:
        return sum(len(kind.indices) * one.parameters for kind in kinds for one in kind.matrices if wanted(one))

    state_bytes = sum(layer.state_bytes for layer in caches or ())
    state_heads = {settings.get(name) for name in _STATE_HEAD_FIELDS} - {None, 1} if state_bytes else set()
    return Anatomy(
        layers=layers,
        parameters=weights.parameters,
        matrix_parameters=in_matrices(lambda matrices: True),
        expert_parameters=in_matrices(lambda matrices: matrices.part == "experts"),
        experts=weights.experts,
        active_experts=_experts_per_token(model) if weights.experts > 1 else 1,
        quantized_parameters=in_matrices(lambda matrices: matrices.format or weights.unknown_formats),
        cache=None if caches is None else counted(tensors for layer in caches for tensors in layer.tensors),
        state_bytes=state_bytes,
        shape=read_architecture(settings),
        context_tokens=context_limit(settings),
        layer_kinds=kinds,
        embedding_parameters=weights.embedding_parameters,
        head=weights.head,
        tied_head=weights.tied_head,
        state_heads=tuple(sorted(state_heads)),
        unknown_formats=weights.unknown_formats,
    )


def _for_own_class(fields: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The config under a model_type that transformers knows. Like an engine, it goes by `architectures` too."""
    classes = [getattr(transformers, str(name), None) for name in fields.get("architectures") or ()]
    if fields.get("model_type") in transformers.CONFIG_MAPPING and (all(classes) or not fields.get("auto_map")):
        return fields
    if config_class := getattr(next(iter(classes), None), "config_class", None):
        return {**fields, "model_type": config_class.model_type}
    # A multimodal wrapper with code of its own may hold a text model that is known.
    text = next((fields[name] for name in _TEXT_CONFIG_FIELDS if isinstance(fields.get(name), dict)), None)
    return _for_own_class(text) if text else None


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


def _build(config: Any) -> Any:
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "trust_remote_code": False}
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config, **options).eval()
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    # The text part of some multimodal families has no class with an output layer.
    return transformers.AutoModel.from_config(config, **options).eval()


def _experts_per_token(model: Any) -> int:
    counts = [getattr(module, "top_k", None) for module in model.modules()]
    counts += [getattr(model.config, name, None) for name in ("num_experts_per_tok", "top_k_experts")]
    found = next((count for count in counts if type(count) is int), None)
    if found is None:
        raise Unsizable("its config does not say how many experts a token reaches")
    return found


def _caches_of(model: Any) -> list[LayerCache] | None:
    """What each layer keeps. None where a pass on the meta device does not show it."""
    tokens = torch.zeros(1, _TOKENS, dtype=torch.long)
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    try:
        with torch.no_grad():
            outputs = model(**inputs, use_cache=True)
        cache = next(value for value in outputs.values() if isinstance(value, transformers.Cache))
    except Exception:  # Some families read a tensor's value in `forward`, and a meta tensor has none.
        return None
    caches = []
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        growing, state_bytes = [], 0
        for name, tensor in _tensors_in(vars(layer)):
            if name in ("keys", "values"):
                _, heads, _, width = tensor.shape
                growing.append(CacheTensors(1, heads, width, getattr(layer, "sliding_window", None)))
            elif tensor.numel() == 0:  # This cache starts to grow only later, as a compressed one does.
                return None
            elif _TOKENS in tensor.shape:
                growing.append(CacheTensors(1, 1, tensor.numel() // _TOKENS))
            else:
                state_bytes += tensor.numel() * tensor.element_size()
        caches.append(LayerCache(growing, state_bytes))
    return caches


def _tensors_in(held: Mapping[Any, Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    for name, value in held.items():
        if isinstance(value, torch.Tensor) and value.ndim > 1:
            yield name, value
        elif isinstance(value, list | dict):
            yield from _tensors_in(value if isinstance(value, dict) else dict(enumerate(value)))
