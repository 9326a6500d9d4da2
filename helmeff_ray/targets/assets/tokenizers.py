"""Find a target's tokenizer, and turn prompt text into its ids."""

from pathlib import Path
from typing import Any

from helmeff_ray.errors import InputError
from helmeff_ray.targets.assets import hub
from helmeff_ray.targets.prompts import PromptMaker, PromptText
from helmeff_ray.targets.target import Target

HELM_TOKENIZERS = {
    "huggingface/gpt2": "openai-community/gpt2",
    "meta/opt": "facebook/opt-66b",
    "bigscience/bloom": "bigscience/bloom",
    "bigscience/t0pp": "bigscience/T0pp",
    "google/t5": "google-t5/t5-small",  # Every size of T5 has the same vocabulary.
    "google/ul2": "google/ul2",
    "eleutherai/gptj": "EleutherAI/gpt-j-6b",
    "eleutherai/gptneox": "EleutherAI/gpt-neox-20b",
}
_NOT_ON_THE_HUB = {
    "ai21/j1": "HELM reached it through AI21's API",
    "cohere/cohere": "HELM reached it through Cohere's API",
    "yandex/yalm": "it is not in the Hugging Face format",
    "tsinghua/glm": "it is not in the Hugging Face format",
}
# Vocabularies keep their special tokens at either end; this many ids are left out of prompts at both.
_RESERVED_IDS = 1024


def tokenizer_id(target: Target) -> str | None:
    """A hub id or folder. None means random ids, as for an architecture with no files of its own."""
    name = target.tokenizer
    if name in _NOT_ON_THE_HUB:
        raise InputError(
            f"{target.name}: the tokenizer {name} cannot be had, since {_NOT_ON_THE_HUB[name]}. Use "
            f"model.{target.model}.tokenizer=huggingface/gpt2, a hub id or a folder: only token counts affect timings."
        )
    if name is not None:
        return HELM_TOKENIZERS.get(name, name)
    if target.id is None or target.inline_config or not target.runs_engine:
        return None
    if target.served and not target.loads_model:
        return None
    if Path(target.id).is_absolute() and not hub.holds(Path(target.id), "tokenizer"):
        return None
    return target.id


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        folder = hub.model_folder(name, "tokenizer")
    except OSError as error:
        raise OSError(f"{error}. Another will do: set model.NAME.tokenizer=huggingface/gpt2 or a folder") from error
    # Given only a config.json, transformers silently builds an empty tokenizer.
    if not hub.holds(folder, "tokenizer"):
        raise InputError(f"{name} holds no tokenizer; set model.NAME.tokenizer")
    return AutoTokenizer.from_pretrained(folder)


def prompt_maker(target: Target, text: PromptText, seed: int) -> PromptMaker:
    vocabulary = target.architecture.vocabulary if target.architecture else None
    name = tokenizer_id(target)
    if name is None:
        size = vocabulary or 32_000
        margin = min(_RESERVED_IDS, size // 8)
        return PromptMaker(seed, range(margin, size - margin))
    tokenizer = load_tokenizer(name)

    def encode(prose: str, special: bool = False) -> list[int]:
        return list(tokenizer.encode(prose, add_special_tokens=special, verbose=False))

    bare, wrapped = encode("word"), encode("word", special=True)
    start = next(index for index in range(len(wrapped)) if wrapped[index : index + len(bare)] == bare)
    prose = encode(text.prose)
    if not prose:
        raise InputError(f"the prompt text has no token under {name}")
    if vocabulary and max(tokenizer.vocab_size - 1, *wrapped) >= vocabulary:
        raise InputError(f"the tokenizer {name} has {len(tokenizer):,} tokens, and the model only {vocabulary:,}")
    by_length = _helm_instances(text, target.tokenizer)
    return PromptMaker(
        seed,
        ordinary=sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids)),
        prose=prose,
        prefix=wrapped[:start],
        suffix=wrapped[start + len(bare) :],
        instances={length: [encode(one) for one in texts] for length, texts in by_length.items()},
    )


def _helm_instances(text: PromptText, tokenizer: str | None) -> dict[int, list[str]]:
    """The files that HELM cut for this tokenizer; else GPT-2's; else the first set there is."""
    preferred = [(tokenizer or "").replace("/", "_"), "huggingface_gpt2", *sorted(text.instances)]
    return next((text.instances[name] for name in preferred if name in text.instances), {})
