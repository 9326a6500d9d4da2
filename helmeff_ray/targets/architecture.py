"""A transformer's dimensions, read from the fields of a Hugging Face config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Families from before the gated MLP. Nearly everything since Llama has one.
_PLAIN_MLP = {
    "bart", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "mpt", "nemotron",
    "opt", "phi", "starcoder2", "t5",
}  # fmt: skip
_LEARNED_POSITIONS = {"bart", "gpt2", "gpt_bigcode", "gpt_neo", "opt"}
# What config.json means when it leaves out tie_word_embeddings.
_TIED_BY_DEFAULT = _LEARNED_POSITIONS | {"bloom", "falcon", "gemma", "gemma2", "gemma3_text", "mpt", "starcoder2", "t5"}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocabulary: int
    gated_mlp: bool = False
    tied_embeddings: bool = True
    learned_positions: int = 0
    experts: int = 1
    active_experts: int = 1
    encoder_layers: int = 0

    @property
    def attention_parameters(self) -> int:
        """The attention parameters of one layer."""
        return 2 * self.hidden * self.head_size * (self.heads + self.kv_heads)

    @property
    def expert_parameters(self) -> int:
        """The parameters of one MLP in one layer."""
        return (3 if self.gated_mlp else 2) * self.hidden * self.ffn

    @property
    def parameters(self) -> int:
        """The count leaves out biases, norms and routers, which are under 0.5% of a real model."""
        layer = self.attention_parameters + self.experts * self.expert_parameters
        cross_attention = self.layers * self.attention_parameters if self.encoder_layers else 0
        embeddings = (1 if self.tied_embeddings else 2) * self.vocabulary + self.learned_positions
        return (self.layers + self.encoder_layers) * layer + cross_attention + embeddings * self.hidden


def _field(config: Mapping[str, Any], *names: str) -> int | None:
    values = ((config.get("text_config") or config).get(name) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def context_limit(config: Mapping[str, Any]) -> int | None:
    return _field(config, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def read_architecture(config: Mapping[str, Any]) -> Architecture | None:
    """None where the fields do not describe a transformer that is known here."""
    model_type = config.get("model_type")
    layers = _field(config, "num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "num_layers")
    hidden = _field(config, "hidden_size", "n_embd", "n_embed", "d_model")
    heads = _field(config, "num_attention_heads", "n_head", "num_heads", "decoder_attention_heads")
    vocabulary = _field(config, "vocab_size")
    if not (isinstance(model_type, str) and layers and hidden and heads and vocabulary):
        return None
    experts = _field(config, "num_local_experts", "num_experts", "n_routed_experts") or 1
    ffn = _field(config, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "d_ff", "decoder_ffn_dim")
    encoder_decoder = config.get("is_encoder_decoder", model_type in ("t5", "bart"))
    return Architecture(
        model_type=model_type,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=_field(config, "num_key_value_heads") or (1 if config.get("multi_query") else heads),
        head_size=_field(config, "head_dim", "d_kv") or hidden // heads,
        ffn=ffn or 4 * hidden,
        vocabulary=vocabulary,
        gated_mlp=model_type not in _PLAIN_MLP or str(config.get("feed_forward_proj")).startswith("gated"),
        tied_embeddings=bool(config.get("tie_word_embeddings", model_type in _TIED_BY_DEFAULT)),
        learned_positions=(context_limit(config) or 0) if model_type in _LEARNED_POSITIONS else 0,
        experts=experts,
        active_experts=min(experts, _field(config, "num_experts_per_tok") or experts),
        encoder_layers=(_field(config, "encoder_layers", "num_layers") or layers) if encoder_decoder else 0,
    )
