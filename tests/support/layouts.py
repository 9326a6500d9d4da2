"""Small models whose sizes divide by some tp and not by others, and ways to quantize them."""

from tests.support.engines import LLAMA, make_target

# 1,152 units are 9 groups of 128, so no even tp keeps the groups whole.
DENSE = LLAMA | {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 1152, "vocab_size": 512}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def compressed(*groups, **rest):
    groups = {str(index): {"targets": targets, "weights": weights} for index, (targets, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **rest}


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}


def on_vllm(fields, quantization=None, **model):
    fields = fields | ({"quantization_config": quantization} if quantization else {})
    return make_target(**{"backend": "vllm", "architecture": fields} | model)
