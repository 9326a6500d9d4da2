"""A model's files, from a folder or the Hugging Face hub. The cache comes first, so a cached model needs no network."""

import contextlib
import json
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from helmeff_ray.errors import InputError, describe
from helmeff_ray.network import is_loopback, no_proxy_variables
from helmeff_ray.textfile import read_text

Part = Literal["config", "tokenizer", "weights"]

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", *_VOCABULARIES)
_QUANTIZATION_FILE = "hf_quant_config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def locate(model_id: str) -> str:
    """A folder's absolute path, since workers start elsewhere; a hub id as it is."""
    path = Path(model_id).expanduser()
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_dir():
        return str(path.resolve())
    if model_id.startswith(("/", ".", "~")) or model_id.count("/") > 1 or not model_id.strip():
        raise InputError(f"There is no folder {model_id!r}, and that is not a hub id (owner/name).")
    return model_id


def holds(folder: Path, part: Part) -> bool:
    if part == "config":
        return (folder / "config.json").is_file()
    if part == "tokenizer":
        return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return True
        if (index := folder / f"{name}.index.json").is_file():
            shards = set(json.loads(index.read_text())["weight_map"].values())
            if all((folder / shard).is_file() for shard in shards):
                return True
    return False


def cached_folder(model_id: str, part: Part) -> Path | None:
    if os.path.isabs(model_id):
        return Path(model_id)
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "tokenizer_config.json"):
        file = try_to_load_from_cache(model_id, name)
        if isinstance(file, str) and holds(Path(file).parent, part):
            return Path(file).parent
    return None


def model_folder(model_id: str, part: Part) -> Path:
    """A local folder with that part of the model, downloaded if need be. Raises OSError."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        return cached_folder(model_id, part) or _download(model_id, part)
    except Exception as error:  # The hub client raises its HTTP library's errors as well as its own.
        raise OSError(
            f"cannot get the {part} of {model_id} from the hub. Check the name, the network, and HF_TOKEN for a "
            f"gated model ({describe(error, 160)})"
        ) from error


def _download(model_id: str, part: Part) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    # The hub's client takes its proxy from the environment, and would send it HF_TOKEN for a mirror on this machine.
    if is_loopback(mirror := os.environ.get("HF_ENDPOINT", "")):
        os.environ.update(no_proxy_variables(urlsplit(mirror).hostname or ""))
    if part == "config":
        folder = Path(hf_hub_download(model_id, "config.json")).parent
        with contextlib.suppress(HfHubHTTPError, EntryNotFoundError):  # Few models have this file.
            hf_hub_download(model_id, _QUANTIZATION_FILE)
        return folder
    files = [name for name in list_repo_files(model_id) if "/" not in name]
    wanted = [name for name in files if any(fnmatch(name, pattern) for pattern in _SMALL_FILES)]
    if part == "weights":
        safetensors = [name for name in files if fnmatch(name, "model*.safetensors")]
        wanted += safetensors or [name for name in files if fnmatch(name, "pytorch_model*.bin")]
    return Path(snapshot_download(model_id, allow_patterns=wanted))


def model_config(model_id: str) -> dict[str, Any]:
    return read_config(model_folder(model_id, "config") / "config.json")


def read_config(file: Path) -> dict[str, Any]:
    """Reads config.json, and adds the quantization that NVIDIA's ModelOpt states in a file beside it."""
    fields, side_file = _read_fields(file), file.with_name(_QUANTIZATION_FILE)
    if file.name == "config.json" and side_file.is_file() and not fields.get("quantization_config"):
        stated = _read_fields(side_file)
        fields["quantization_config"] = {"quant_method": "modelopt", **stated.get("quantization", stated)}
    return fields


def _read_fields(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise InputError(f"{file} is not a model's config.")
    return fields


def revision(folder: Path) -> str | None:
    """The commit hash of a cached snapshot."""
    return folder.name if folder.parent.name == "snapshots" else None
