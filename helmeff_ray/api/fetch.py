import pyarrow as pa

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.api.results import PathLike, table_of, verb
from helmeff_ray.config.schema import Config
from helmeff_ray.config.score import Score
from helmeff_ray.errors import InputError, listing
from helmeff_ray.helm.scoring.entries import fetch_data, listed_entries, scenario_of, was_fetched
from helmeff_ray.helm.scoring.helm_process import HelmMissing, find_helm
from helmeff_ray.targets.assets import hub
from helmeff_ray.targets.assets.texts import BOOKS, book_path, load_text
from helmeff_ray.targets.assets.tokenizers import tokenizer_id
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.targets.target import Target


@verb
def fetch(*overrides: str, config_dir: PathLike | None = None) -> pa.Table:
    """Download what the sweep needs into the cache, so that it can run with no network. One row per item."""
    config = load_config(overrides, config_dir)
    try:
        rows = [
            {"name": name, "part": part, "folder": str(hub.model_folder(name, part))}
            for name, part in _needs(targets_of(config))
        ]
    except OSError as error:
        raise InputError(str(error)) from error
    load_text(config.prompts)
    books = [{"name": "books", "part": "text", "folder": str(book_path(BOOKS[0]).parent)}]
    scenarios = _fetch_scenarios(config.score) if config.score else []
    return table_of([*rows, *(books if config.prompts.source == "books" else []), *scenarios])


def _fetch_scenarios(score: Score) -> list[dict[str, str]]:
    helm = find_helm(score)
    entries = listed_entries(helm, score)
    if failures := fetch_data(helm, score, entries):
        entry, message = next(iter(failures.items()))
        others = f" Also: {listing(list(failures)[1:], 3)}." if len(failures) > 1 else ""
        count = f"{len(failures)} of {len(entries)} run entries"
        raise InputError(
            f"Cannot fetch {count} into {helm.data_dir}. For {entry}, HELM says: {message.rstrip('.')}.{others}"
        )
    names = dict.fromkeys(map(scenario_of, entries))
    return [{"name": name, "part": "scenario", "folder": str(helm.data_dir)} for name in names]


def _missing_scenarios(score: Score) -> list[str]:
    try:
        helm = find_helm(score)
    except HelmMissing:
        return ["HELM itself (`make helm`)"]
    missing = [entry for entry in listed_entries(helm, score) if not was_fetched(helm.data_dir, entry)]
    return [f"the data of {name}" for name in dict.fromkeys(map(scenario_of, missing))]


def _needs(targets: list[Target]) -> list[tuple[str, hub.Part]]:
    needs: list[tuple[str, hub.Part]] = []
    for target in targets:
        if target.id and not target.inline_config and target.loads_model:
            needs.append((target.id, "weights" if target.weights == "pretrained" else "config"))
        if tokenizer := tokenizer_id(target):
            needs.append((tokenizer, "tokenizer"))
    return list(dict.fromkeys(needs))


def missing_downloads(config: Config, targets: list[Target]) -> list[str]:
    missing = [f"the {part} of {name}" for name, part in _needs(targets) if hub.cached_folder(name, part) is None]
    no_books = config.prompts.source == "books" and not all(book_path(number).exists() for number in BOOKS)
    return missing + ["the books"] * no_books + (_missing_scenarios(config.score) if config.score else [])
