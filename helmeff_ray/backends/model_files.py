"""The files that an engine loads a target from."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from helmeff_ray.errors import InputError, suggest
from helmeff_ray.targets.architecture import read_architecture
from helmeff_ray.targets.assets import hub
from helmeff_ray.targets.assets.cache import cache_folder, fingerprint, write_to_cache
from helmeff_ray.targets.target import Target

# Spellings that transformers accepts without keeping them as attributes.
_OLDER_FIELDS = {"rope_theta", "rope_scaling", "rotary_pct", "rotary_emb_base", "torch_dtype", "head_dim"}
# Fields that only an engine reads, or that transformers keeps in another form.
_ENGINE_FIELDS = {"quantization_config", "scoring_func", "topk_method", "global_head_dim", "num_global_key_value_heads"}


def source_folder(target: Target) -> Path | None:
    """The model's own folder. None for an architecture that the sweep's config states."""
    if target.id is None or target.inline_config:
        return None
    return hub.model_folder(target.id, "weights" if target.weights == "pretrained" else "config")


def revision_of(target: Target) -> str | None:
    folder = source_folder(target)
    return hub.revision(folder) if folder else None


def model_folder(target: Target) -> Path:
    """Return a folder for an engine that needs one. It is named by content, since vLLM's compile cache uses paths."""
    if folder := source_folder(target):
        return folder
    fields = checked_config(target)
    folder = cache_folder() / "architectures" / fingerprint(fields)
    if not (folder / "config.json").is_file():
        write_to_cache(folder / "config.json", json.dumps(fields, sort_keys=True))
    return folder


def checked_config(target: Target) -> dict[str, Any]:
    """transformers replaces a mistyped or missing field by a default, which would measure another model."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    fields = dict(target.model_config)
    model_type = fields.pop("model_type")
    defaults = AutoConfig.for_model(model_type)
    known = {*defaults.to_dict(), *defaults.attribute_map, *_OLDER_FIELDS, *_ENGINE_FIELDS}
    for name in sorted(fields.keys() - known):
        raise InputError(f"architecture.{name} is not a field of {model_type}. {suggest(name, known)}")
    built = read_architecture(AutoConfig.for_model(model_type, **fields).to_dict())
    assert target.architecture is not None and built is not None
    stated = asdict(target.architecture)
    if "qk_rope_head_dim" in fields:
        # Latent attention states its heads in parts, and transformers calls the rotated part head_dim.
        del stated["head_size"]
    for name, value in stated.items():
        if getattr(built, name) != value:
            raise InputError(
                f"transformers would build this architecture with {name}={getattr(built, name)}, "
                f"not {value}; state that field in `architecture`"
            )
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    return ({"architectures": [causal_class]} if causal_class else {}) | target.model_config
