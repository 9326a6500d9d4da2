"""Which chat template a target's prompts get. HELM's own client for open models applies the tokenizer's, if any."""

import contextlib
import hashlib
from pathlib import Path

from helmeff_ray.config.score import Score
from helmeff_ray.errors import InputError
from helmeff_ray.helm.own_suite import BY_SERVER
from helmeff_ray.store.files import read_json
from helmeff_ray.targets.assets import hub
from helmeff_ray.targets.assets.tokenizers import tokenizer_id
from helmeff_ray.targets.registry import dialects
from helmeff_ray.targets.target import Target

_TEMPLATE_FILE = "chat_template.jinja"
_DIGEST_LENGTH = 12


def takes_raw_prompts(target: Target) -> bool:
    """In every other dialect a prompt is a user's message, and the server applies the template."""
    return dialects()[target.served.dialect if target.served else target.backend].gives_log_probabilities


def local_tokenizer(target: Target) -> Path | None:
    """Downloads nothing. A server that the user's own command starts is taken to have loaded the entry's `id`."""
    name = tokenizer_id(target) or (target.id if target.served else None)
    with contextlib.suppress(InputError, ValueError):  # Such a server's `id` need not name any files.
        folder = hub.cached_folder(name, "tokenizer") if name else None
        return folder if folder and hub.holds(folder, "tokenizer") else None
    return None


def fetched_tokenizer(target: Target) -> Path | None:
    """Raises OSError."""
    from huggingface_hub import hf_hub_download

    name = tokenizer_id(target)
    if name is None:
        return local_tokenizer(target)
    folder = hub.model_folder(name, "tokenizer")
    if takes_raw_prompts(target) and hub.revision(folder) and _template_in(folder) is None:
        # Earlier releases cached tokenizers without this file. Most base models have none.
        with contextlib.suppress(Exception):
            hf_hub_download(name, _TEMPLATE_FILE, revision=hub.revision(folder))
    return folder


def template_for(target: Target, score: Score, tokenizer: Path | None) -> str | None:
    """The Jinja source of the template that we apply ourselves."""
    if not takes_raw_prompts(target) or score.chat_template is False:
        return None
    template = _template_in(tokenizer) if tokenizer else None
    if score.chat_template and template is None:
        raise InputError(f"score.chat_template is true, and it has none. Set model.{target.model}.tokenizer")
    return template if score.chat_template or not (tokenizer and _is_base_qwen(tokenizer)) else None


def template_label(target: Target, template: str | None) -> str | None:
    """The label that is recorded with a score."""
    if not takes_raw_prompts(target):
        return BY_SERVER
    return template and f"sha256:{hashlib.sha256(template.encode()).hexdigest()[:_DIGEST_LENGTH]}"


def _config(folder: Path) -> dict[str, object]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.is_file() else {}


def _template_in(folder: Path) -> str | None:
    if (folder / _TEMPLATE_FILE).is_file():
        return (folder / _TEMPLATE_FILE).read_text("utf-8")
    template = _config(folder).get("chat_template")
    if isinstance(template, list):
        template = next((one["template"] for one in template if one["name"] == "default"), None)
    return template if isinstance(template, str) and template else None


def _is_base_qwen(folder: Path) -> bool:
    """Base Qwen models carry a template too, which HELM says to turn off. Chat ones end with <|im_end|>."""
    config = _config(folder)
    return str(config.get("tokenizer_class")).startswith("Qwen2") and config.get("eos_token") == "<|endoftext|>"
