"""Folders of earlier releases, corrected as they are read. Their files are not changed."""

from typing import TYPE_CHECKING

from helmeff_ray.sweep.architecture import Architecture
from helmeff_ray.sweep.cut_down import paper_model

if TYPE_CHECKING:
    from helmeff_ray.store.manifest import Manifest, TargetRecord

# In a target's record: the factor for those of its stored rows whose caveat does not say that they were scaled.
SCALE_ON_READING = "scale_on_reading"


def scale_caveat(scale: float) -> str:
    return f"runtime scaled by {scale:g}"


def migrated(manifest: "Manifest") -> "Manifest":
    for record in manifest.targets.values():
        _complete_cut_down_model(record)
    return manifest


def _complete_cut_down_model(record: "TargetRecord") -> None:
    """Earlier releases stored the log of a cut-down model as it ran, unless --scale and --gpus were given."""
    settings = record.settings
    if settings.get("backend") != "megatron" or not (settings.get("source") and settings.get("architecture")):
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
