"""vLLM's names for a checkpoint's quantization, which often differ from those in its config.json."""

from collections.abc import Mapping
from typing import Any

from helmeff_ray.targets.quantization import quantization_of

# From each method's `override_quantization_method` in vLLM.
_BY_METHOD = {"awq": "auto_awq", "gptq": "auto_gptq", "auto-round": "inc", "mxfp8": "modelopt_mxfp8"}
_BY_MODEL_TYPE = {("gpt_oss", "mxfp4"): "gpt_oss_mxfp4", ("deepseek_v4", "fp8"): "deepseek_v4_fp8"}
_BY_MODELOPT_ALGORITHM = {
    "MXFP8": "modelopt_mxfp8", "FP4": "modelopt_fp4", "INT8_PB_WO": "modelopt_int8", "MIXED": "modelopt_mixed",
}  # fmt: skip
_MODELOPT_CACHE_TYPES = {"fp8": "fp8_e4m3", "nvfp4": "nvfp4"}
# vLLM loads the checkpoint in another way if one of these is asked for. Any other name is replaced or refused.
_OTHER_LOADERS = ("moe_wna16", "humming")


def quantization_settings(fields: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The `quantization` and `kv_cache_dtype` that vLLM will report for this config.json and these options."""
    asked, cache_type = options.get("quantization"), options.get("kv_cache_dtype", "auto")
    own = quantization_of(fields) or {}
    method = str(own.get("quant_method") or "").lower()
    if method.startswith("modelopt"):
        own = {**own, **(own.get("quantization") or {})}
        algorithm = str(own.get("quant_algo")).upper()
        method = next((name for part, name in _BY_MODELOPT_ALGORITHM.items() if part in algorithm), method)
        cache_type = _modelopt_cache_type(own) if cache_type == "auto" else cache_type
    method = _BY_MODEL_TYPE.get((str(fields.get("model_type")), method)) or _BY_METHOD.get(method, method)
    return {"kv_cache_dtype": cache_type, "quantization": asked if asked in _OTHER_LOADERS or not method else method}


def _modelopt_cache_type(config: Mapping[str, Any]) -> str:
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        scheme = {8: "fp8", 4: "nvfp4"}.get(scheme.get("num_bits", 0)) if scheme.get("type") == "float" else None
    return _MODELOPT_CACHE_TYPES.get(str(scheme).lower(), "auto")
