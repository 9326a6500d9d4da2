"""A resumed target runs as its stored rows did, even where new targets now get other settings."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from helmeff_ray.sweep.target import Target


def predates(target: "Target", setting: str) -> bool:
    """Whether the target has rows from a release that did not record this setting."""
    # A target with no rows is told at most whether its folder uses CUDA graphs.
    has_rows = bool(target.begun_with.keys() - {"cuda_graphs"})
    return has_rows and setting not in target.begun_with


def as_first_recorded(target: "Target", settings: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that its stored rows lack. They stay unknown, so it is not pooled with newer targets."""
    return {name: value for name, value in settings.items() if not predates(target, name)}


def expert_routing(target: "Target") -> str | None:
    """Dummy weights all come from one seed, so a router would pick the same few experts and read too few weights."""
    is_simulated = target.weights == "random" and not predates(target, "expert_routing")
    has_experts = any(part and part.experts > 1 for part in (target.architecture, target.anatomy))
    return "uniform_random" if is_simulated and has_experts else None
