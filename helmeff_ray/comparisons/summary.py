"""Cost models as a table: TTFT and TPOT at each measured prompt length."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from helmeff_ray.comparisons.variants import variant_changes
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.cost.limits import decode_shares
from helmeff_ray.models.fits.surface import Surface


def interval(name: str, value: float | None, margin: float | None) -> dict[str, float | None]:
    """Columns NAME_s, NAME_low_s and NAME_high_s."""
    if value is None or margin is None or np.isnan(margin):
        return {f"{name}_s": value, f"{name}_low_s": None, f"{name}_high_s": None}
    high = value + margin
    low = value**2 / high if high else 0.0  # Symmetric in ratio, as a Prediction's is.
    return {f"{name}_s": value, f"{name}_low_s": low, f"{name}_high_s": high}


def summary_rows(model: CostModel) -> Iterator[dict[str, Any]]:
    of_target = {"failure_rate": model.failure_rate, "caveat": model.caveat}
    of_target |= {"cuda_graphs": model.cuda_graphs, "device_share": model.device_share}
    if model.variance:
        of_target |= {f"observed_{name}": value for name, value in model.variance.model_dump().items()}
    for surface in model.surfaces:
        for prompt in surface.prompt_tokens:
            shares = decode_shares(model, (surface.batch_size, surface.completions), prompt + 1)
            bandwidth = {"decode_bandwidth_share": shares.bandwidth if shares else None}
            yield model.label() | _figures(surface, prompt) | of_target | bandwidth
    if helm := model.helm:
        for length, seconds in sorted(helm.runtime_for_prompt_tokens.items()):
            figures = {"batch_size": 1, "completions": 1, "prompt_tokens": length}
            times = interval("first_token", seconds + (helm.overhead or 0), None)
            times |= interval("output_token", helm.runtime_per_output_token, None)
            yield model.label() | figures | times | {"fit_error": None, "trials": None} | of_target
    elif not model.surfaces:
        yield model.label() | of_target | {"error": model.problem}


def _figures(surface: Surface, prompt: float) -> dict[str, Any]:
    first_token, output_token = interval("first_token", None, None), interval("output_token", None, None)
    if surface.separable:
        answer = surface.predict(np.array([prompt]), np.ones(1))
        first_token = interval("first_token", answer.runtime_s.item(), answer.margin_s.item())
        first_token["first_token_high_s"] = answer.high_s.item()
    if step := surface.token_time(prompt + 1):
        output_token = interval("output_token", step.seconds, step.margin_s)
    return {
        "batch_size": surface.batch_size,
        "completions": surface.completions,
        "prompt_tokens": round(prompt),
        **first_token,
        **output_token,
        "fit_error": surface.left_out_error,
        "trials": surface.trials,
    }


def side_tables(models: Collection[CostModel]) -> dict[str, str]:
    """As JSON for a table's metadata: each variant against its model's first."""
    return {"variants": json.dumps(variant_changes(models))}
