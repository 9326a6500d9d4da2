"""Warnings that a dedicated device's timings were not steady."""

from collections.abc import Iterator

from helmeff_ray.models.fits.surface import Surface

# Both are a judgement. A dedicated GPU repeats within a percent or so, and residuals are a few percent.
_UNSTABLE = 0.05
_POOR_FIT = 0.10


def worst_fit_error(surfaces: list[Surface]) -> float | None:
    errors = [surface.left_out_error for surface in surfaces if surface.left_out_error is not None]
    return max(errors, default=None)


def instability_warnings(surfaces: list[Surface]) -> Iterator[str]:
    noise = max(surface.noise or 0 for surface in surfaces)
    drift = max(surface.drift for surface in surfaces)
    error = worst_fit_error(surfaces) or 0
    if noise > _UNSTABLE:
        yield f"unstable timings: repeats differ by {noise:.0%}. Close other programs, or raise sampling.repeats"
    if drift > _UNSTABLE:
        yield f"unstable timings: speed drifted by {drift:.0%} during the run. Look for heat or other load"
    if error > _POOR_FIT:
        yield f"the model misses left-out cells by {error:.0%} on average; its intervals allow for that"
