"""What the logs of Narayanan et al. (2023) leave unsaid: the GPU, HELM's name for a model, and its real depth."""

from pathlib import Path

from helmeff_ray.interop.imported import Imported
from helmeff_ray.store.schema import scale_caveat
from helmeff_ray.sweep.cut_down import WholeModel, paper_model
from helmeff_ray.sweep.gpus import datasheet


def complete_from_paper(target: Imported, log: Path) -> None:
    _take_device_from_folder(target, log)
    _match_model(target, log)


def _take_device_from_folder(target: Imported, log: Path) -> None:
    gpu = datasheet(log.resolve().parent.name)
    if gpu and not target.device:
        target.device = gpu.name
        target.notes.append(f"the GPU is taken to be {gpu.name}, after the folder's name; --device sets another")


def _match_model(target: Imported, log: Path) -> None:
    """A log of some of a model's layers stands for the whole model, unless --scale says otherwise."""
    target.helm_name = f"megatron/{target.model}-log"
    logged, described = target.stated_architecture, target.architecture
    if logged is None or described is None:
        return
    whole = paper_model(log.stem, logged) or WholeModel(described, {})
    if whole.is_cut_down_to(logged):
        # A cost model holds the architecture as it ran, and the scale that makes it whole.
        target.architecture, target.anatomy = logged, None
        if not target.is_scale_given:
            target.scale = whole.scale_from(logged)
        target.notes.append(whole.caveat_on(logged, target.scale))
        if not whole.is_reached_by(target.scale, logged):
            return
        if not target.is_scale_given:
            target.notes.append(scale_caveat(target.scale))
        target.gpus = target.gpus or whole.gpus_from((target.tp or 1) * (target.pp or 1))
    target.helm_name, target.training = whole.entry.get("helm_name", target.helm_name), whole.training
