"""How a module's weights and a cached value are stored, from a quantization config or an engine's option."""

import fnmatch
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from helmeff_ray.targets.anatomy import Format, Unsizable

Fields = Mapping[str, Any]

_BYTE, _FP8_BLOCKS = Format(8), Format(8, group=128)
# With the scales: MX formats have a byte for 32 values, NVFP4 one for 16, and bitsandbytes a float32 for 64.
# Engines pad an expert's slice of MXFP4 to whole groups.
_MXFP4, _NVFP4 = Format(4.25), Format(4.5, group=16)
_FORMATS = {
    "fp8": _BYTE, "fbgemm_fp8": _BYTE, "fp8_per_tensor": _BYTE, "fp8_per_block": _BYTE, "fp8_per_channel": _BYTE,
    "fp8_per_channel_per_token": _BYTE, "fp8_pb_wo": _FP8_BLOCKS, "int8": _BYTE, "int8_per_channel_weight_only": _BYTE,
    "experts_int8": _BYTE, "mxfp8": Format(8.25, group=32), "mxfp4": _MXFP4, "fp4": _MXFP4, "nvfp4": _NVFP4,
    "nvfp4_per_token": _NVFP4, "nvfp4_weight_only": _NVFP4, "w4a16_nvfp4": _NVFP4, "nvfp4_awq": _NVFP4,
    "nf4": Format(4.5),
}  # fmt: skip
_EXPERTS_ONLY = {"mxfp4", "experts_int8"}
_INTEGER_GROUPS = {"awq", "gptq", "auto-round"}
# For these methods vLLM repeats an expert's scales over smaller groups, down to this size, when a slice needs it.
_REGROUPS_EXPERTS, _SMALLEST_GROUP = _INTEGER_GROUPS | {"fp8"}, 32
_SCALE_BITS, _NARROW_SCALE_BITS, _UNQUANTIZED_BITS = 16, 8, 16
_EXCLUSION_KEYS = (
    "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules", "exclude",
)  # fmt: skip

# A checkpoint's names differ from those of transformers' classes in these ways.
_LAYER_PREFIXES = ("model.", "", "language_model.model.", "model.language_model.", "backbone.")
_HEAD_NAMES = ("lm_head", "language_model.lm_head", "head")
_SYNONYMS = {
    "mlp": ("block_sparse_moe", "ffn"), "self_attn": ("attn",), "gate_up_proj": ("gate_proj", "w1"),
    "down_proj": ("w2",),
}  # fmt: skip


def quantization_of(fields: Fields) -> Fields | None:
    text = fields.get("text_config")
    config = fields.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)
    return config if isinstance(config, dict) else None


def method_format(method: object) -> Format:
    if str(method).lower() not in _FORMATS:
        raise Unsizable(f"the quantization {method} is not known here")
    return _FORMATS[str(method).lower()]


def is_for_experts_only(method: object) -> bool:
    return str(method).lower() in _EXPERTS_ONLY


class Checkpoint:
    """The format of each module under one quantization config. Raises Unsizable."""

    def __init__(self, config: Fields, expert_dtype: str | None = None) -> None:
        self._config = config
        self._method = str(config.get("quant_method")).lower()
        self._expert_dtype = config.get("expert_dtype") or expert_dtype
        self._excluded = _Names(str(pattern) for key in _EXCLUSION_KEYS for pattern in config.get(key) or ())
        # ModelOpt's mixed precision names the algorithm of each module.
        self._listed: Fields = config.get("quantized_layers") or {}
        self._groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
        self._targets = [_Names(group.get("targets") or ()) for group in self._groups]

    @property
    def lists_modules(self) -> bool:
        return bool(self._listed or self._groups)

    def format_of(self, module: str, is_expert: bool = False) -> Format | None:
        """Return the format of a matrix, such as model.layers.3.self_attn.q_proj, or None if it is unquantized."""
        names = _spellings(module)
        if self._excluded.cover(names):
            return None
        found = self._named(names) or self._by_default(names, is_expert)
        if found and is_expert and self._method in _REGROUPS_EXPERTS:
            return replace(found, group=math.gcd(found.group, _SMALLEST_GROUP))
        return found

    def format_of_head(self) -> Format | None:
        """The output layer is quantized only where the config says so by name."""
        if self._config.get("lm_head") is True:
            return self._by_default(_HEAD_NAMES, is_expert=False)
        return None if self._excluded.cover(_HEAD_NAMES) else self._named(_HEAD_NAMES)

    def _named(self, names: Sequence[str]) -> Format | None:
        for name in names:
            all_experts = re.sub(r"(?<=\.experts)\..*", "", name)
            if listed := self._listed.get(name) or self._listed.get(all_experts):
                return method_format(listed.get("quant_algo"))
        for group, targets in zip(self._groups, self._targets, strict=True):
            if targets.cover(names):
                return _in_groups(group["weights"])
        return None

    def _by_default(self, names: Sequence[str], is_expert: bool) -> Format | None:
        config = self._config
        if config.get("load_in_4bit") or config.get("load_in_8bit"):
            return method_format("nf4" if config.get("load_in_4bit") else "int8")
        if self._listed and self._method != "fp8":  # An FP8 checkpoint lists only the modules that differ.
            return None
        if self._groups and not self._listed:
            general = (group for group in self._groups if "Linear" in (group.get("targets") or ["Linear"]))
            return next((_in_groups(group["weights"]) for group in general), None)
        if self._method in _INTEGER_GROUPS:
            own = self._overrides(names)
            bits, group = (own.get(key, config.get(key)) for key in ("bits", "group_size"))
            return None if bits == _UNQUANTIZED_BITS else _in_groups({"num_bits": bits, "group_size": group})
        if is_expert and self._expert_dtype:
            return method_format(self._expert_dtype)
        if is_for_experts_only(self._method) and not is_expert:
            return None
        if block := config.get("weight_block_size"):
            return _in_groups({"num_bits": method_format(self._method).bits, "block_structure": block})
        return method_format(config.get("quant_algo") or self._method)

    def _overrides(self, names: Sequence[str]) -> Fields:
        """GPTQModel's `dynamic` and AutoRound's `extra_config` give single modules another width."""
        for rule, values in (self._config.get("dynamic") or {}).items():
            if any(re.match(rule.removeprefix("+:").removeprefix("-:"), name) for name in names):
                return {"bits": _UNQUANTIZED_BITS} if rule.startswith("-:") else values
        extra = self._config.get("extra_config") or {}
        return next((extra[name] for name in names if name in extra), {})


def _in_groups(weights: Fields) -> Format:
    bits, group = weights.get("num_bits"), weights.get("group_size")
    if type(bits) is not int:
        raise Unsizable("its quantization config does not say how many bits a weight has")
    if type(group) is int and group > 0:
        return Format(bits + (_NARROW_SCALE_BITS if weights.get("type") == "float" else _SCALE_BITS) / group, group)
    _, inputs = weights.get("block_structure") or (1, 1)
    return Format(bits, group=max(1, int(inputs)))


def _spellings(module: str) -> list[str]:
    """The names that checkpoints give this module. One of an expert's matrices stands for those of all experts."""
    _, found, inside = f".{module}".partition(".layers.")
    if not found:
        return [module]
    names = ["layers"]
    for part in inside.split("."):
        others = ("experts.0",) if part == "experts" else _SYNONYMS.get(part, ())
        names = [f"{name}.{spelling}" for name in names for spelling in (part, *others)]
    return [module, *(prefix + name for prefix in _LAYER_PREFIXES for name in names)]


class _Names:
    """A config's list of modules: regular expressions after re:, globs, or parts of names."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._plain, expressions = set[str](), []
        for pattern in patterns:
            if pattern.startswith("re:"):
                expressions.append(pattern.removeprefix("re:"))
            elif "*" in pattern:
                expressions.append(fnmatch.translate(pattern))
            else:
                self._plain.add(pattern.strip("."))
        self._expression = re.compile("|".join(f"(?:{one})" for one in expressions) or "(?!)")

    def cover(self, names: Iterable[str]) -> bool:
        """Match whole parts, so that mlp.gate is not mlp.gate_proj. What covers a module covers those inside it."""
        for name in names:
            parts = name.split(".")
            for end in range(1, len(parts) + 1):
                if self._expression.match(".".join(parts[:end])):
                    return True
                if any(".".join(parts[start:end]) in self._plain for start in range(end)):
                    return True
        return False


def cache_bits(kv_cache_dtype: object, config: Fields | None) -> float | None:
    """Return the KV cache's bits, or None for the model's own type. At auto, the checkpoint's scales decide."""
    name = str(kv_cache_dtype or "auto").lower()
    if name == "auto" and config:
        if scheme := config.get("kv_cache_scheme"):
            return scheme.get("num_bits") if isinstance(scheme, dict) else method_format(scheme).bits
        name = str(config.get("kv_cache_quant_algo") or "auto").lower()
    if name in ("auto", "float16", "bfloat16", "bf16"):
        return None
    if name.startswith(("fp8", "int8")):
        return 8
    if name not in _FORMATS:
        raise Unsizable(f"the KV cache's type {name} is not known here")
    return _FORMATS[name].bits
