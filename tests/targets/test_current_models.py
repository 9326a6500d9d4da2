import json

import pytest
import torch
import transformers
import yaml

from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.transformers.backend import TransformersBackend
from helmeff_ray.resources import shipped
from helmeff_ray.targets.architecture import read_architecture
from helmeff_ray.targets.catalog import catalog
from helmeff_ray.targets.target import Target

# In billions, to the digits that were published. Of a multimodal model, the text model.
PUBLISHED = {
    "gpt_oss_20b": "20.91",
    "gpt_oss_120b": "116.83",
    "deepseek_v3": "671",
    "gemma4_26b_a4b": "25.2",
    "llama4_scout": "107.77",
    "llama4_maverick": "400.7",
    "qwen3_30b_a3b": "30.5",
    "qwen3_32b_fp8": "32.8",
}
# Six layers hold every kind of layer that these families have. The windows are shorter than the prompts.
SHRUNKEN = {
    "num_hidden_layers": 6,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "sliding_window": 8,
    "attention_chunk_size": 8,
    "intermediate_size": 32,
    "intermediate_size_mlp": 64,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "num_local_experts": 16,
    "n_routed_experts": 16,
    "vocab_size": 512,
}
PROMPTS = [list(range(20, 33)), list(range(50, 63))]
OUTPUT_TOKENS = 12


def unquantized(name):
    fields = catalog()[name]["architecture"]
    return {field: value for field, value in fields.items() if field != "quantization_config"}


def shrunken(name):
    fields = unquantized(name)
    small = {field: SHRUNKEN.get(field, value) for field, value in fields.items()}
    if fields["num_key_value_heads"] == fields["num_attention_heads"]:
        small["num_key_value_heads"] = small["num_attention_heads"]
    # With small weights, or tied ones, a random model repeats one token, which any loop would get right.
    return small | {"initializer_range": 0.3, "tie_word_embeddings": False}


def test_every_model_of_the_group_has_a_published_size():
    group = yaml.safe_load((shipped("conf") / "model" / "current.yaml").read_text())
    assert sorted(group["defaults"]) == sorted(PUBLISHED)


def test_the_stored_head_size_of_latent_attention_is_the_released_one():
    """A resume compares it with that of the run's earlier start."""
    assert read_architecture(unquantized("deepseek_v3")).head_size == 7168 // 128


@pytest.mark.parametrize("name", PUBLISHED)
def test_current_models_have_their_published_size(name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**unquantized(name)))
    digits = len(PUBLISHED[name].partition(".")[2])
    assert f"{model.num_parameters() / 1e9:.{digits}f}" == PUBLISHED[name]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_shrunken_model_gives_the_librarys_own_greedy_tokens(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(shrunken(name)))
    target = Target(name, name, "transformers", id=str(tmp_path), dtype="float32", weights="random")
    backend = TransformersBackend(target, Seat(device="cpu"))
    tokens = backend.generate(PROMPTS, OUTPUT_TOKENS, 1).tokens

    backend.model.generation_config.eos_token_id = None
    prompt = torch.tensor(PROMPTS)
    output = backend.model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=OUTPUT_TOKENS, do_sample=False
    )
    assert tokens == output[:, -OUTPUT_TOKENS:].tolist()
    assert len(set(tokens[0])) > 4
