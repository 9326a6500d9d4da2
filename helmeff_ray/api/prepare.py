"""The first steps of every verb that takes a sweep."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

from helmeff_ray.api.results import PathLike
from helmeff_ray.backends.sizing import anatomy_of
from helmeff_ray.client.keys import read_key
from helmeff_ray.config.schema import Config
from helmeff_ray.config.secrets import referenced_secrets
from helmeff_ray.errors import InputError, listing
from helmeff_ray.masking import TELLING_LENGTH
from helmeff_ray.store.recordings import read_recording
from helmeff_ray.targets.assets import hub
from helmeff_ray.targets.assets.tokenizers import HELM_TOKENIZERS, tokenizer_id
from helmeff_ray.targets.expand import Entry, Sources, entries_of, expand, has_backend, loads_model
from helmeff_ray.targets.specs import ReplaySpec
from helmeff_ray.targets.target import Target


def targets_of(config: Config) -> list[Target]:
    entries = [_located(entry) for entry in entries_of(config)]
    replays = [entry for entry in entries if has_backend(entry.keys, ReplaySpec)]
    recordings = {entry.name: read_recording(entry.model_name, entry.keys) for entry in replays}
    targets = expand(config, entries, Sources(hub.model_config, anatomy_of, recordings))
    if not any(target.cells for target in targets):
        raise InputError(f"{targets[0].name}: {targets[0].error}")
    return [_with_key_and_price_checked(_with_prompts_checked(target, config), config) for target in targets]


def _located(entry: Entry) -> Entry:
    model = entry.keys
    names = {"id": model.id} if loads_model(model) else {}
    if model.tokenizer not in HELM_TOKENIZERS:
        names["tokenizer"] = model.tokenizer
    try:
        located = {key: hub.locate(value) for key, value in names.items() if value}
    except InputError as error:
        raise InputError(f"model.{entry.model_name}: {error}") from error
    return entry._replace(keys=model.model_copy(update=located))


def _with_prompts_checked(target: Target, config: Config) -> Target:
    if tokenizer_id(target) is None and config.prompts.source != "filler" and not target.recording:
        error = f"prompts.source={config.prompts.source} needs a tokenizer; set model.{target.model}.tokenizer"
        return replace(target, error=error)
    return target


def _with_key_and_price_checked(target: Target, config: Config) -> Target:
    """An endpoint needs its key, and a price if dollars are to be counted."""
    if (endpoint := target.endpoint) is None:
        return target
    if config.budget.usd and endpoint.price is None:
        raise InputError(
            f"budget.usd cannot be kept without a price. Set model.{target.model}.price.input_usd_per_million and "
            "output_usd_per_million (0 for a server of your own), or use budget.requests."
        )
    key = read_key(endpoint)
    elsewhere = [config.model_dump_json(), *referenced_secrets(endpoint.headers).values()]
    if key and len(key) >= TELLING_LENGTH and any(key in text for text in elsewhere):
        raise InputError(f"{target.name}: its key is in the config, which is stored. See key_env and key_header.")
    lacks = []
    if endpoint.key_required and not key:
        lacks.append(f"{endpoint.key_variables[0]} is not set")
    if not endpoint.optional:
        return replace(target, error=lacks[0]) if lacks else target
    if endpoint.retired and endpoint.retired <= date.today():
        return replace(target, skip_reason=f"its provider retired it on {endpoint.retired}")
    if not config.budget.usd:
        lacks.append("there is no budget.usd")
    return replace(target, skip_reason=", and ".join(lacks) or None)


def run_dir_of(config: Config) -> Path:
    if config.run_dir is not None:
        if not config.run_dir.strip():
            raise InputError("run_dir is empty; name a folder, or leave the key out.")
        return Path(config.run_dir).expanduser()
    stem = f"{config.sweep}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path("results", stem + (f"-{count}" if count > 1 else "")) for count in range(1, 1000))
    return next(path for path in candidates if not path.exists())


def sweep_arguments(
    overrides: tuple[str, ...], config_dir: PathLike | None, run_dir: PathLike | None = None
) -> list[str]:
    """The arguments that repeat a sweep or, with `run_dir`, that resume it."""
    kept = [one for one in overrides if not one.lstrip("+").startswith("run_dir=")]
    return [
        *kept,
        *([f"run_dir={run_dir}"] if run_dir else []),
        *([f"--config-dir={config_dir}"] if config_dir else []),
    ]


def command_line(overrides: tuple[str, ...], config_dir: PathLike | None, run_dir: PathLike | None = None) -> str:
    return shlex.join(["helmeff", *sweep_arguments(overrides, config_dir, run_dir)])


def skipped_notes(skipped: Mapping[str, Sequence[object]], adapted: Collection[str]) -> Iterator[str]:
    for reason, cells in skipped.items():
        fate = "adapted" if reason in adapted else "skipped"
        yield f"{fate} {len(cells)} cell{'s' * (len(cells) > 1)} ({reason}): {listing(map(str, cells), 6)}"
