"""The only code that knows of earlier releases. It corrects their folders as they are read, and changes no file."""

import contextlib
import re
import shlex
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml
from pydantic import TypeAdapter

from helmeff_ray.config.load_test import LoadTest
from helmeff_ray.config.prices import Price, PriceByToken
from helmeff_ray.config.schema import Grid
from helmeff_ray.config.secrets import concealed
from helmeff_ray.resources import shipped
from helmeff_ray.store.manifest import Manifest, TargetRecord
from helmeff_ray.store.schema import scale_caveat, scaled
from helmeff_ray.targets.architecture import Architecture
from helmeff_ray.targets.cells import grid_cells
from helmeff_ray.targets.cut_down import paper_model
from helmeff_ray.targets.registry import engines, stored_spec
from helmeff_ray.targets.specs import EngineSpec
from helmeff_ray.textfile import read_text
from helmeff_ray.workload.stages import identity_of, stages_of, workload_of_grid

# In a target's record: the factor for those of its stored rows whose caveat does not say that they were scaled.
_SCALE_ON_READING = "scale_on_reading"
_SHIPPED_CLASS = re.compile(r"helmeff_ray\.backends\.(vllm|transformers|megatron)\.(backend\.)?\w+Backend")
_SHORT_REPLIES = re.compile(r"its replies have [\d,]+ tokens on average, for ([\d,]+) asked")
# In the manifest: true unless the run began when every loop was eager.
_GRAPHS_BY_DEFAULT = "graphs_by_default"
# A run's stored config holds a copy of the price list that shipped then.
EARLIER_PRICE_LISTS = [
    {
        "V100": Price(usd_per_hour=3.06, watts=300, date="2023-05"),
        "A100": Price(usd_per_hour=4.096, watts=400, date="2023-05"),
        "A100 PCIe": Price(usd_per_hour=4.096, watts=300, date="2023-05"),
        "H100": Price(usd_per_hour=12.29, watts=700, date="2023-07"),
        "H100 PCIe": Price(usd_per_hour=12.29, watts=350, date="2023-07"),
        "A10G": Price(usd_per_hour=1.006, watts=300, date="2026-06"),
        "T4": Price(watts=70),
        "L4": Price(watts=72),
        "L40S": Price(watts=350),
        "H200": Price(watts=700),
        "B200": Price(watts=1000),
    },
]


def migrated(manifest: Manifest) -> Manifest:
    for record in manifest.targets.values():
        _follow_moved_backend(record)
        _complete_cut_down_model(record)
        _complete_vllm_settings(record)
        if record.price:
            record.price = _with_shipped_tiers(record.price, record.settings.get("id"))
    for start in manifest.starts:
        # Earlier releases kept only the shell line.
        with contextlib.suppress(ValueError):
            start.overrides = start.overrides or shlex.split(start.command)[1:]
    _recover_asked_lengths(manifest)
    return manifest


def columns_to_migrate(manifest: Manifest) -> list[str]:
    """The columns that `migrated_trials` needs."""
    return ["target", "caveat"] if _scales(manifest) else []


def migrated_trials(trials: pa.Table, manifest: Manifest) -> pa.Table:
    for name, scale in _scales(manifest).items():
        is_scaled = pc.match_substring(pc.fill_null(trials["caveat"], ""), scale_caveat(scale))
        is_due = pc.and_not(pc.equal(trials["target"], name), is_scaled)
        due = scaled(trials.filter(is_due), scale)
        index = due.column_names.index("caveat")
        due = due.set_column(index, due.field(index), pa.repeat(manifest.targets[name].caveat, len(due)))
        trials = pa.concat_tables([trials.filter(pc.invert(is_due)), due])
    return trials


def _scales(manifest: Manifest) -> dict[str, float]:
    records = manifest.targets.items()
    return {name: scale for name, record in records if (scale := getattr(record, _SCALE_ON_READING, None))}


def for_migrated_trials(record: TargetRecord) -> TargetRecord:
    """The record to store beside rows that were corrected when they were read, as those of an export were."""
    return record.model_copy(update={_SCALE_ON_READING: None}) if hasattr(record, _SCALE_ON_READING) else record


def complete_fit(model: Any, record: TargetRecord) -> bool:
    """Adds what a cost model in an older model.json lacks. Returns whether its warnings must be derived again."""
    if model.price:
        model.price = _with_shipped_tiers(model.price, model.id)
    if "cuda_graphs" in model.model_fields_set:
        return False
    model.cuda_graphs, model.quantized = record.cuda_graphs, record.quantized
    return True


def is_corrected_since_fit(record: TargetRecord, fitted_caveat: str | None) -> bool:
    """Whether the target's times have been corrected since it was fitted. A correction always adds a caveat."""
    return "source" in record.settings and fitted_caveat != record.caveat


def price_list_behind(stored: Mapping[str, Price], todays: Mapping[str, Price]) -> Mapping[str, Price]:
    """The shipped price list that was merged into a stored config."""
    lists = [todays, *EARLIER_PRICE_LISTS]
    return max(lists, key=lambda prices: sum(stored.get(name) == price for name, price in prices.items()))


def for_resume(manifest: Manifest, secrets: dict[str, str]) -> Manifest:
    """Earlier releases stored a secret's value where its reference now stands."""
    return Manifest.model_validate(concealed(manifest.model_dump(mode="json"), secrets)) if secrets else manifest


def settings_of_new_targets(manifest: Manifest) -> dict[str, Any]:
    """In a run that began when every loop was eager, the targets that have no rows yet run eagerly too."""
    return {} if getattr(manifest, _GRAPHS_BY_DEFAULT, False) else {"cuda_graphs": False}


def note_start(manifest: Manifest, measured: Collection[str]) -> None:
    """A run that has measured nothing yet takes today's defaults from now on."""
    if not measured:
        setattr(manifest, _GRAPHS_BY_DEFAULT, True)


def _complete_vllm_settings(record: TargetRecord) -> None:
    """The first release cut vLLM's limits to the grid, and did not record that. A replay copies its source's record."""
    settings, spec = record.engine_settings, stored_spec(record.settings.get("backend") or "")
    vllm_version = ((record.environment or {}).get("versions") or {}).get("vllm")
    if not (settings and vllm_version) or "sized_for" in settings:
        return
    if "replays" in record.settings or (isinstance(spec, EngineSpec) and "sized_for" in spec.stack_settings):
        settings.update({"sized_for": "grid", "graphed_prefill_tokens": None} | settings)


def _follow_moved_backend(record: TargetRecord) -> None:
    """A shipped engine could be named by a class path that it no longer has."""
    if named := _SHIPPED_CLASS.fullmatch(str(record.settings.get("backend"))):
        record.settings["backend"] = engines()[named[1]].class_path


@cache
def _shipped_endpoint_prices() -> dict[str, Price]:
    entries = yaml.safe_load(read_text(shipped("conf") / "model" / "endpoints.yaml"))
    return {entry["id"]: TypeAdapter(PriceByToken).validate_python(entry["price"]) for entry in entries.values()}


def _with_shipped_tiers(price: Price, model_id: str | None) -> Price:
    """The first release stored a shipped endpoint's price without its tiers and its cached-input rate."""
    whole = _shipped_endpoint_prices().get(model_id or "", price)
    return whole if price == whole.model_copy(update={"tiers": (), "cached_input_usd_per_million": None}) else price


def _recover_asked_lengths(manifest: Manifest) -> None:
    """Earlier releases kept only a checksum of what a stage asked for, and a warning where replies were far shorter."""
    stages = [stage for record in manifest.targets.values() for stage in record.stages.values()]
    unknown = [stage for stage in stages if stage.was_run_here and stage.asked_output_tokens is None]
    for stage in unknown:
        if said := _SHORT_REPLIES.search(" ".join(stage.warnings)):
            stage.asked_output_tokens = float(said[1].replace(",", ""))
    if not (unknown and manifest.config.get("load")):
        return
    load = LoadTest.model_validate(manifest.config["load"])
    if not load.takes_grid:
        return
    lengths = workload_of_grid(grid_cells(Grid.model_validate(_without_concurrency(manifest.config["grid"]))))
    identities = {identity_of(planned.draw()) for planned in stages_of(load, lengths, manifest.config["seed"])}
    for stage in (stage for stage in unknown if stage.asked in identities):
        # If the grid has several lengths, their mean depends on which requests succeeded, which is not known here.
        if np.ptp(lengths.prompt_tokens) == 0:
            stage.asked_prompt_tokens = float(lengths.prompt_tokens[0])
        if np.ptp(lengths.output_tokens) == 0:
            stage.asked_output_tokens = float(lengths.output_tokens[0])


def _without_concurrency(grid: dict[str, Any]) -> dict[str, Any]:
    """`grid.concurrency` is retired."""
    extra = [_without_concurrency(cell) for cell in grid.get("extra") or ()]
    return {key: value for key, value in grid.items() if key != "concurrency"} | ({"extra": extra} if extra else {})


def _complete_cut_down_model(record: TargetRecord) -> None:
    """Earlier releases stored the log of a cut-down model as it ran, unless --scale and --gpus were given."""
    settings = record.settings
    # Only trials that were imported from a log come with both an architecture and a name for HELM.
    if not (settings.get("source") and settings.get("architecture") and record.helm_name) or record.helm_model:
        return
    logged = Architecture(**settings["architecture"])
    if f"it ran {logged.layers} of" in (record.caveat or ""):
        return
    whole = paper_model(settings["source"], logged)
    if whole is None or not whole.is_cut_down_to(logged):
        return
    caveats = [record.caveat]
    if settings.get("scale", 1) == 1:
        settings["scale"] = whole.scale_from(logged)
        setattr(record, _SCALE_ON_READING, settings["scale"])
        caveats.append(scale_caveat(settings["scale"]))
    record.caveat = "; ".join(filter(None, [*caveats, whole.caveat_on(logged, settings["scale"])]))
    if not whole.is_reached_by(settings["scale"], logged):
        return
    logged_gpus = (settings.get("tp") or 1) * (settings.get("pp") or 1)
    if record.environment and record.environment.get("gpus") == logged_gpus:
        record.environment["gpus"] = whole.gpus_from(logged_gpus)
    record.helm_name = whole.entry["helm_name"]
    record.training = record.training or whole.training
