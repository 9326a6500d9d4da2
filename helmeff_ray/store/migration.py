"""Folders of earlier releases, corrected as they are read. Their files are not changed."""

import re
from typing import TYPE_CHECKING

import numpy as np

from helmeff_ray.config.load_test import LoadTest
from helmeff_ray.config.schema import Grid
from helmeff_ray.sweep.architecture import Architecture
from helmeff_ray.sweep.cells import grid_cells
from helmeff_ray.sweep.cut_down import paper_model
from helmeff_ray.sweep.stages import identity_of, stages_of, traffic_of_grid

if TYPE_CHECKING:
    from helmeff_ray.store.manifest import Manifest, TargetRecord

# In a target's record: the factor for those of its stored rows whose caveat does not say that they were scaled.
SCALE_ON_READING = "scale_on_reading"
_SHORT_REPLIES = re.compile(r"its replies have [\d,]+ tokens on average, for ([\d,]+) asked")


def scale_caveat(scale: float) -> str:
    return f"runtime scaled by {scale:g}"


def migrated(manifest: "Manifest") -> "Manifest":
    for record in manifest.targets.values():
        _complete_cut_down_model(record)
    _recover_asked_lengths(manifest)
    return manifest


def _recover_asked_lengths(manifest: "Manifest") -> None:
    """Earlier releases kept only a checksum of what a stage asked for, and a warning where replies were far shorter."""
    stages = [stage for record in manifest.targets.values() for stage in record.stages.values()]
    unknown = [stage for stage in stages if stage.was_played_here and stage.asked_output_tokens is None]
    for stage in unknown:
        if said := _SHORT_REPLIES.search(" ".join(stage.warnings)):
            stage.asked_output_tokens = float(said[1].replace(",", ""))
    if not (unknown and manifest.config.get("load")):
        return
    load = LoadTest.model_validate(manifest.config["load"])
    if not load.takes_grid:
        return
    lengths = traffic_of_grid(grid_cells(Grid.model_validate(manifest.config["grid"])))
    identities = {identity_of(planned.draw()) for planned in stages_of(load, lengths, manifest.config["seed"])}
    for stage in (stage for stage in unknown if stage.asked in identities):
        # Of a grid of several lengths, which requests succeeded is not known here.
        if np.ptp(lengths.prompt_tokens) == 0:
            stage.asked_prompt_tokens = float(lengths.prompt_tokens[0])
        if np.ptp(lengths.output_tokens) == 0:
            stage.asked_output_tokens = float(lengths.output_tokens[0])


def _complete_cut_down_model(record: "TargetRecord") -> None:
    """Earlier releases stored the log of a cut-down model as it ran, unless --scale and --gpus were given."""
    settings = record.settings
    # Of all imported trials, only a log's come with both an architecture and a name for HELM.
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
        setattr(record, SCALE_ON_READING, settings["scale"])
        caveats.append(scale_caveat(settings["scale"]))
    record.caveat = "; ".join(filter(None, [*caveats, whole.caveat_on(logged, settings["scale"])]))
    if not whole.is_reached_by(settings["scale"], logged):
        return
    logged_gpus = (settings.get("tp") or 1) * (settings.get("pp") or 1)
    if record.environment and record.environment.get("gpus") == logged_gpus:
        record.environment["gpus"] = whole.gpus_from(logged_gpus)
    record.helm_name = whole.entry["helm_name"]
    record.training = record.training or whole.training
