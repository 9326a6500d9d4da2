"""What `predict` and `estimate` share: the table of answers to a question."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from helmeff_ray.api.question import Question
from helmeff_ray.api.results import PathLike, table_of, warn_once
from helmeff_ray.config.prices import Price
from helmeff_ray.errors import InputError, suggest
from helmeff_ray.helm import workload as helm
from helmeff_ray.models.cost.cost_model import CostModel, NoAnswer
from helmeff_ray.models.cost.host import host_warning
from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.models.fits.surface import Prediction
from helmeff_ray.models.prices.costs import price_labels, request_figures
from helmeff_ray.models.prices.workload import PERCENTILE_COLUMNS, Figures, Pricer, PricerAt, per_request, totals_of
from helmeff_ray.workload.workload import Workload

__all__ = ["Predictor", "Question", "answer", "choose"]

Predictor = Callable[[Floats, Floats], Prediction]
# Gives the predictor for a model, a batch size and a number of completions.
PredictorAt = Callable[[CostModel, int, int], Predictor]

_JOULES_PER_MWH = 3.6e9
_NOTABLE_FAILURE_RATE = 0.05
_ROWS_PER_BLOCK = 100_000
# After the columns that were released, so that those keep their places in a CSV.
_LAST_COLUMNS = (
    "interpolated", "interpolated_requests", "min_batch_size", "price_source", "first_token_s", "token_s",
    "usd_per_million_tokens", "usd_per_million_output_tokens", *PERCENTILE_COLUMNS, "run", "tp",
    "cached_tokens", "cache_write_tokens", "total_cached_tokens", "total_cache_write_tokens",
)  # fmt: skip


def choose(models: Sequence[CostModel], target: str | None, run_dir: PathLike) -> list[CostModel]:
    """Select one target by its name, or all the targets of one model."""
    if not models:
        raise InputError(f"{run_dir} has no trials yet. For stages of load, see `stages` and `capacity`.")
    if target is None:
        return list(models)
    by_name = [model for model in models if model.target == target]
    by_model = [model for model in models if model.model == target]
    if not (by_name or by_model):
        raise InputError(f"{run_dir} has no target {target}. {suggest(target, (one.target for one in models))}")
    return by_name or by_model


def answer(
    question: Question,
    models: Sequence[CostModel],
    price_of: Callable[[CostModel], Price],
    predictor_at: PredictorAt,
    labels_for: Callable[[CostModel], dict[str, Any]],
) -> pa.Table:
    """Each target's rows together, the fastest target first."""

    def pricer_at(model: CostModel, price: Price, batch_size: int) -> Pricer:
        predictor = predictor_at(model, batch_size, question.completions)

        def pricer(prompt: Floats, output: Floats, **cache: Floats) -> Figures:
            whole = predictor(prompt, output)
            figures = request_figures(model, price, whole, prompt, output, batch_size, question.completions, **cache)
            return figures | _token_times(predictor, whole, prompt, output)

        return pricer

    tables, refusals = [], []
    notes: list[tuple[str, str | None]] = []
    for model in models:
        price = price_of(model)
        try:
            figures = _figures(question, model, partial(pricer_at, model, price))
        except NoAnswer as error:
            refusals.append((model.target, f"no answer, since {error}"))
            continue
        constants = _constants(question, model, price) | _training(model, figures) | labels_for(model)
        tables.append(_labelled(figures, model.target, constants))
        notes += [(model.target, note) for note in _notes(question, model, figures)]
    if not tables:
        target, refusal = refusals[0]
        raise InputError(f"{target}: {refusal}.")
    warn_once([*refusals, *notes])
    return pa.concat_tables(sorted(tables, key=_total_runtime), promote_options="permissive")


def _token_times(predictor: Predictor, whole: Prediction, prompt: Floats, output: Floats) -> Figures:
    lengths, positions = np.unique(prompt, return_inverse=True)
    try:
        first_token_s = predictor(lengths, np.ones(len(lengths))).runtime_s[positions]
    except NoAnswer:  # Its cells cannot tell prefill from decode.
        first_token_s = np.full(len(prompt), np.nan)
    later_tokens = np.where(output > 1, output - 1, np.nan)
    return {"first_token_s": first_token_s, "token_s": (whole.runtime_s - first_token_s) / later_tokens}


def _figures(question: Question, model: CostModel, pricer_at: PricerAt) -> pa.Table:
    if question.is_helm:
        return _helm_figures(question, model, pricer_at)
    if question.workload is None or question.per_request:
        return per_request(question.requests, pricer_at, question.batch_size)
    return table_of([totals_of(question.requests, pricer_at, question.batch_size, question.completions)])


def _helm_figures(question: Question, model: CostModel, pricer_at: PricerAt) -> pa.Table:
    runs, _ = helm.runs_for(model, question.helm_runs)
    pricer = pricer_at(question.batch_size)
    if question.per_request:
        return table_of(row for run in runs for row in helm.instance_rows(run, pricer))
    if question.by == "group":
        return table_of(helm.group_rows(runs, pricer))
    if question.by == "scenario":
        return table_of(row for run in runs for row in helm.scenario_rows(run, pricer))
    instances = [instance for run in runs for instance in run.instances]
    requests = Workload(
        np.array([round(instance.prompt_tokens) for instance in instances]),
        np.array([round(instance.output_tokens) for instance in instances]),
        counts=np.array([instance.requests for instance in instances]),
    )
    return table_of([totals_of(requests, pricer_at, question.batch_size, question.completions)])


def _constants(question: Question, model: CostModel, price: Price) -> dict[str, Any]:
    return {
        "batch_size": question.batch_size,
        "completions": question.completions,
        "kind": model.kind,
        **price_labels(model, price),
        "failure_rate": model.failure_rate,
        "caveat": model.caveat,
    }


def _training(model: CostModel, figures: pa.Table) -> dict[str, Any]:
    if model.training is None:
        return {}
    break_even = None
    if len(figures) == 1 and (joules := _joules_per_request(figures.to_pylist()[0])):
        # Both sides pay for the data centre's overhead.
        break_even = model.training.energy_mwh * _JOULES_PER_MWH / (joules * model.training.pue)
    return {
        "training_energy_mwh": model.training.energy_mwh,
        "training_co2_tonnes": model.training.co2_tonnes,
        "break_even_requests": break_even,
    }


def _joules_per_request(row: dict[str, Any]) -> float | None:
    if row.get("total_energy_j"):
        return row["total_energy_j"] / row["requests"]
    return row.get("energy_j")


def _notes(question: Question, model: CostModel, figures: pa.Table) -> Iterator[str | None]:
    yield model.caveat
    yield host_warning(model)
    if question.is_helm:
        _, tokenizer_note = helm.runs_for(model, question.helm_runs)
        yield tokenizer_note
    if figures["extrapolated"].to_numpy().any():
        yield "extrapolated beyond what was measured"
    if model.failure_rate > _NOTABLE_FAILURE_RATE:
        yield f"{model.failure_rate:.0%} of its attempts failed; these figures are of the rest"


def _labelled(figures: pa.Table, target: str, constants: dict[str, Any]) -> pa.Table:
    """A column that the figures have already, as with a workload's own batch sizes, stays."""
    table = figures.add_column(0, "target", _repeated(target, len(figures)))
    for name, value in constants.items():
        if name not in figures.column_names:
            table = table.append_column(name, _repeated(value, len(figures)))
    last = [name for name in _LAST_COLUMNS if name in table.column_names]
    return table.select([*(name for name in table.column_names if name not in last), *last])


def _total_runtime(table: pa.Table) -> float:
    name = "total_runtime_s" if "total_runtime_s" in table.column_names else "runtime_s"
    return table[name].to_numpy().sum()


def _repeated(value: Any, count: int) -> pa.ChunkedArray:
    """One short array many times over, so that a million rows do not each store the same text."""
    block = pa.repeat(value, min(count, _ROWS_PER_BLOCK))
    return pa.chunked_array([block.slice(0, count - start) for start in range(0, count, len(block))])
