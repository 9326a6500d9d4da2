"""A server needs a tokenizer, and a bare architecture has none. It gets one in which each word is a token."""

import json
from pathlib import Path

from helmeff_ray.client.prompts import WORDS
from helmeff_ray.errors import InputError
from helmeff_ray.targets.assets import hub
from helmeff_ray.targets.assets.cache import cache_folder, fingerprint, write_to_cache
from helmeff_ray.targets.assets.tokenizers import tokenizer_id
from helmeff_ray.targets.target import Target

_UNKNOWN, _END = "<unknown>", "<end>"
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"


def tokenizer_folder(target: Target) -> Path:
    if name := tokenizer_id(target):
        return hub.model_folder(name, "tokenizer")
    if target.architecture is None:
        raise InputError(f"it has no tokenizer; set model.{target.model}.tokenizer")
    size = target.architecture.vocabulary
    folder = cache_folder() / "tokenizers" / fingerprint([size, WORDS])
    if not (folder / "tokenizer.json").is_file():
        _write(folder, size)
    return folder


def _write(folder: Path, size: int) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [_UNKNOWN, _END, *dict.fromkeys(WORDS), *(f"w{number}" for number in range(size))][:size]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=_UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": _CHAT_TEMPLATE}
    write_to_cache(folder / "tokenizer_config.json", json.dumps(config))
    write_to_cache(folder / "tokenizer.json", tokenizer.to_str())
