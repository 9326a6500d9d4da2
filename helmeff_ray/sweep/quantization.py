"""How many bits a weight and a cached value take, from a quantization config or an engine's option."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from helmeff_ray.sweep.anatomy import Unsizable

Fields = Mapping[str, Any]

# With the scales: MX formats have a byte for 32 values, NVFP4 one for 16, and bitsandbytes a float32 for 64.
_BITS = {
    "fp8": 8, "fbgemm_fp8": 8, "fp8_per_tensor": 8, "fp8_per_block": 8, "fp8_per_channel": 8, "fp8_pb_wo": 8,
    "fp8_per_channel_per_token": 8, "int8": 8, "int8_per_channel_weight_only": 8, "experts_int8": 8, "mxfp8": 8.25,
    "mxfp4": 4.25, "nvfp4": 4.5, "nvfp4_per_token": 4.5, "nvfp4_weight_only": 4.5, "nf4": 4.5,
}  # fmt: skip
_EXPERTS_ONLY = {"mxfp4", "experts_int8"}
_SCALE_BITS, _NARROW_SCALE_BITS = 16, 8
_EXCLUSION_KEYS = (
    "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules", "exclude",
)  # fmt: skip
# A multimodal checkpoint has these before the names of its text model's weights.
_WRAPPER_PREFIXES = ("", "language_model.")


def quantization_of(fields: Fields) -> Fields | None:
    text = fields.get("text_config")
    config = fields.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)
    return config if isinstance(config, dict) else None


def method_bits(method: object) -> float:
    if str(method).lower() not in _BITS:
        raise Unsizable(f"the quantization {method} is not known here")
    return _BITS[str(method).lower()]


def is_for_experts_only(method: object) -> bool:
    return str(method).lower() in _EXPERTS_ONLY


def weight_bits(config: Fields) -> float:
    method = config.get("quant_algo") or config.get("quant_method")
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return method_bits("nf4" if config.get("load_in_4bit") else "int8")
    if config.get("config_groups"):
        widths = {_bits_in_groups(group.get("weights") or {}) for group in config["config_groups"].values()}
        if len(widths) > 1:
            raise Unsizable("its weights are quantized to several widths")
        return widths.pop()
    if method in ("awq", "gptq"):
        return _bits_in_groups({"num_bits": config.get("bits"), "group_size": config.get("group_size")})
    if config.get("expert_dtype") not in (None, method):
        raise Unsizable("its weights are quantized to several widths")
    return method_bits(method)


def _bits_in_groups(weights: Fields) -> float:
    bits, group = weights.get("num_bits"), weights.get("group_size")
    if type(bits) is not int:
        raise Unsizable("its quantization config does not say how many bits a weight has")
    scale_bits = _NARROW_SCALE_BITS if weights.get("type") == "float" else _SCALE_BITS
    return bits + (scale_bits / group if type(group) is int and group > 0 else 0)


def is_quantized(config: Fields, module: str, is_expert: bool) -> bool:
    """Whether the config covers the matrix of this module, such as model.layers.3.self_attn.q_proj."""
    if is_for_experts_only(config.get("quant_method")) and not is_expert:
        return False
    names = {prefix + module for prefix in _WRAPPER_PREFIXES} | {module.replace("model.", "model.language_model.", 1)}
    patterns = [str(pattern) for key in _EXCLUSION_KEYS for pattern in config.get(key) or ()]
    return not any(_names(pattern, name) for pattern in patterns for name in names)


def _names(pattern: str, module: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), module) is not None
    # By whole parts, so that mlp.gate is not mlp.gate_proj.
    return f".{pattern}." in f".{module}." or ("*" in pattern and fnmatchcase(f"{module}.", f"{pattern}.*"))


def cache_bits(kv_cache_dtype: object, config: Fields | None) -> float | None:
    """None for the model's own type. Left at auto, an engine takes the type that the checkpoint has scales for."""
    name = str(kv_cache_dtype or "auto").lower()
    if name == "auto" and config:
        if scheme := config.get("kv_cache_scheme"):
            return scheme.get("num_bits") if isinstance(scheme, dict) else method_bits(scheme)
        name = str(config.get("kv_cache_quant_algo") or "auto").lower()
    if name in ("auto", "float16", "bfloat16"):
        return None
    if name.startswith(("fp8", "int8")):
        return 8
    if name not in _BITS:
        raise Unsizable(f"the KV cache's type {name} is not known here")
    return _BITS[name]
