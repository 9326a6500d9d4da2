"""How near each target is to the least time that its GPUs' datasheet allows."""

from typing import Any

from helmeff_ray import units
from helmeff_ray.errors import as_sentences
from helmeff_ray.models.cost.limits import Rate, decode_bandwidth, deployment_of, prefill_flops
from helmeff_ray.reporting.targets import Row, ShownTarget


class Floors:
    """Each target's shares of its GPUs' peaks, as `utilization` gives them, at its smallest batch."""

    def __init__(self, targets: list[ShownTarget]) -> None:
        self.rows: list[Row] = []
        self.chart: list[dict[str, Any]] = []
        self._notes: list[tuple[str, str]] = []
        for target in targets:
            if target.model.gpus and target.model.prompt_lengths():
                self._add(target)

    def _add(self, target: ShownTarget) -> None:
        model, gpu, deployment = target.model, target.model.gpu, deployment_of(target.model)
        if gpu is None or deployment is None:
            needs = "a known GPU and a known decoder-only architecture that is not quantized"
            self._notes.append((target.name, f"left out: it needs {needs}"))
            return
        axes = min(model.prompt_lengths())
        context = model.prompt_lengths()[axes][0]
        best_prefill, step = prefill_flops(model, deployment, axes), model.token_time(context, *axes)
        decode = _share(decode_bandwidth(model, deployment, axes), deployment.tp * gpu.bandwidth)
        prefill = _share(best_prefill.rate if best_prefill else None, deployment.tp * gpu.flops(deployment.dtype))
        if decode is None and prefill is None:
            self._notes.append((target.name, "left out: its cells cannot tell prefill from decode"))
            return
        if gpu.speed_is_assumed:
            self._notes.append((target.name, f"its peaks are those of the {gpu.name}"))
        if any(share and share.value > 1 for share in (decode, prefill)):
            self._notes.append((target.name, "above the peak, so its GPU, dtype or architecture is not as recorded"))
        label = target.name + f", batch {axes[0]}" * (axes[0] > 1) + f", {axes[1]} completions" * (axes[1] > 1)
        self.chart.append({"label": label, "decode": decode, "prefill": prefill})
        self.rows.append(
            {
                "Target": label,
                "TPOT": units.duration(step.seconds) if step else "",
                "Floor": units.duration(step.seconds * decode.value) if step and decode else "",
                "Decode, of peak bandwidth": units.percent(decode.value) if decode else "",
                "Prefill, of peak arithmetic": units.percent(prefill.value) if prefill else "",
                "At prompt": f"{best_prefill.prompt_tokens:,}" if best_prefill else "",
                "On": target.runs_on,
            }
        )

    def notes(self) -> list[str]:
        return as_sentences(self._notes)


def _share(rate: Rate | None, peak: float) -> Rate | None:
    return Rate(*(float(figure) / peak for figure in rate)) if rate else None
