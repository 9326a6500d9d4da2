from typing import Any

import pyarrow as pa

from helmeff_ray.api.answers import choose
from helmeff_ray.api.results import PathLike, table_of, verb, warn_once
from helmeff_ray.errors import InputError
from helmeff_ray.models.cost.host import host_warning
from helmeff_ray.models.cost.limits import Rate, decode_bandwidth, deployment_of, prefill_flops
from helmeff_ray.models.cost.model_file import load_models
from helmeff_ray.store.run import Run


@verb
def utilization(run_dir: PathLike, *, target: str | None = None) -> pa.Table:
    """The share of peak arithmetic that each target reaches in prefill, and of peak memory bandwidth in decode."""
    rows, notes = [], list[tuple[str, str | None]]()
    for model in choose(load_models(Run.open(run_dir)), target, run_dir):
        gpu, deployment = model.gpu, deployment_of(model)
        if gpu is None or deployment is None:
            needs = "a known GPU and a known decoder-only architecture that is not quantized"
            notes.append((model.target, f"left out: it needs {needs}"))
            continue
        if gpu.speed_is_assumed:
            notes.append((model.target, f"its peaks are those of the {gpu.name}"))
        for batch_size, completions in model.prompt_lengths():
            prefill = prefill_flops(model, deployment, (batch_size, completions))
            decode = decode_bandwidth(model, deployment, (batch_size, completions))
            if prefill is None and decode is None:
                notes.append((model.target, "left out: its cells cannot tell prefill from decode"))
                continue
            row = model.label() | {"batch_size": batch_size, "completions": completions}
            row["prompt_tokens"] = prefill.prompt_tokens if prefill else None
            row |= _share(
                "prefill_flops", prefill.rate if prefill else None, deployment.tp * gpu.flops(deployment.dtype)
            )
            row |= _share("decode_bandwidth", decode, deployment.tp * gpu.bandwidth)
            if max(row["prefill_flops_share"] or 0, row["decode_bandwidth_share"] or 0) > 1:
                notes.append((model.target, "above the peak, so its GPU, dtype or architecture is not as recorded"))
            rows.append(row | {"caveat": model.caveat})
        notes += [(model.target, model.caveat), (model.target, host_warning(model))]
    if not rows:
        name, reason = notes[0]
        raise InputError(f"{name} is {reason}. For imported targets, see `import --device` and `--arch`.")
    warn_once(notes)
    return table_of(rows)


def _share(name: str, rate: Rate | None, peak: float) -> dict[str, Any]:
    return {
        name: rate.value if rate else None,
        f"{name}_share": rate.value / peak if rate else None,
        f"{name}_share_low": rate.low / peak if rate else None,
        f"{name}_share_high": rate.high / peak if rate else None,
    }
