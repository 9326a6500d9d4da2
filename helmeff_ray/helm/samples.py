"""The instances behind a score of HELM's. The score itself is always HELM's own figure."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean

from helmeff_ray.comparisons.score_intervals import Interval, Sample, Stratum, mean_of_sample
from helmeff_ray.helm.runs import HelmRun

# By sub-split, and then by instance.
_Values = dict[str | None, dict[str, float]]

# Times, counts and likelihoods, which have no bounds even where every value happens to lie within 0 to 1.
_UNBOUNDED = ("inference_", "num_", "training_", "logprob", "bits_per_byte", "perplexity", "batch_size")
# HELM derives these from the summed log-probability, over the sum of another count.
_RATIOS = {"bits_per_byte": "num_bytes", "logprob_per_byte": "num_bytes", "perplexity": "num_perplexity_tokens"}
# Scores of all the instances together, which lie within 0 to 1.
_WHOLE_SHARES = ("ece_", "platt_ece_", "selective_", "bias_metric:", "classification_")
_FOLD = "fold "
_ROUNDING = 1e-6


def mean_score(runs: Sequence[HelmRun], metric: str, split: str, perturbation: str | None = None) -> float | None:
    scores = [run.score(metric, split, perturbation) for run in runs]
    known = [score for score in scores if score is not None and not math.isnan(score)]
    return fmean(known) if known else None


def sample_of(runs: Sequence[HelmRun], metric: str, split: str, perturbation: str | None = None) -> Sample | None:
    """What `mean_score` is the mean of. None if the runs' files do not hold that."""
    parts: dict[Hashable, list[Stratum]] = defaultdict(list)
    for run in runs:
        score = run.score(metric, split, perturbation)
        if score is None or math.isnan(score):
            continue
        values = _values_behind(score, run, run.stored_name(metric), split, perturbation)
        if not values:
            return None
        for sub_split, own in values.items():
            parts[run.spec.scenario_spec.model_dump_json(), sub_split].append(Stratum(1 / len(values), own))
    strata = {key: _merged(same_instances) for key, same_instances in parts.items()}
    is_share = not metric.startswith(_UNBOUNDED) and all(
        0 <= value <= 1 and not unit.startswith(_FOLD)
        for stratum in strata.values()
        for unit, value in stratum.values.items()
    )
    bounds = Interval(0, 1) if metric.startswith(_WHOLE_SHARES) else None
    return Sample(strata, is_share, bounds) if strata else None


def is_by_instance(sample: Sample) -> bool:
    return not any(unit.startswith(_FOLD) for stratum in sample.strata.values() for unit in stratum.values)


def _merged(strata: list[Stratum]) -> Stratum:
    """Asking the same instances in two ways does not make them twice as many."""
    by_instance = defaultdict(list)
    for stratum in strata:
        for instance, value in stratum.values.items():
            by_instance[instance].append(value)
    return Stratum(sum(one.weight for one in strata), {name: fmean(own) for name, own in by_instance.items()})


def _values_behind(score: float, run: HelmRun, metric: str, split: str, perturbation: str | None) -> _Values:
    if metric in _RATIOS and perturbation is None:
        values = _linearized(score, run, metric, split)
    else:
        values = _per_instance(run, metric, split, perturbation)
    if values:
        mean = mean_of_sample(Sample({key: Stratum(1, own) for key, own in values.items()}, is_share=False))
        if math.isclose(mean, score, rel_tol=_ROUNDING, abs_tol=_ROUNDING):
            return values
    return _jackknifed(score, run, metric, split, perturbation)


def _per_instance(run: HelmRun, metric: str, split: str, perturbation: str | None) -> _Values:
    """The mean over train trials of an instance's value, or of its worst among the original and its perturbations."""
    found: dict[tuple[str | None, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for value in run.per_instance.values(metric, split):
        instance, trial, change = value.asked
        if change is None or (perturbation and change.counts_for(perturbation)):
            found[value.sub_split, instance][trial].append(value.mean)
    values: _Values = defaultdict(dict)
    for (sub_split, instance), trials in found.items():
        values[sub_split][instance] = fmean(min(own) if perturbation else fmean(own) for own in trials.values())
    return values


def _totals(run: HelmRun, metric: str, split: str) -> dict[str, float]:
    """A long text is scored in several requests."""
    totals: dict[str, float] = defaultdict(float)
    for value in run.per_instance.values(metric, split):
        if value.asked.perturbation is None:
            totals[value.asked.instance_id] += value.total
    return totals


def _linearized(score: float, run: HelmRun, metric: str, split: str) -> _Values:
    """Linearize a ratio of two sums into the score plus each instance's influence on it (the delta method)."""
    logprobs, sizes = (_totals(run, name, split) for name in ("logprob", _RATIOS[metric]))
    if not any(sizes.values()):
        return {}
    ratio, mean_size = sum(logprobs[name] for name in sizes) / sum(sizes.values()), fmean(sizes.values())
    slope = {"bits_per_byte": -1 / math.log(2), "logprob_per_byte": 1, "perplexity": -score}[metric]
    return {None: {name: score + slope * (logprobs[name] - ratio * size) / mean_size for name, size in sizes.items()}}


def _jackknifed(score: float, run: HelmRun, metric: str, split: str, perturbation: str | None) -> _Values:
    """Return Tukey's pseudo-values, centred on the score, for a score of all instances at once, as calibration is."""
    without = {}
    for fold, stats in run.left_out.items():
        found = [stat for stat in stats if stat.count and stat.is_score(metric, split, perturbation)]
        if not found:
            return {}  # It depends on a single fold, so its uncertainty cannot be estimated.
        without[fold] = sum(stat.sum for stat in found) / sum(stat.count for stat in found)
    if len(without) < 2:
        return {}
    centre, others = fmean(without.values()), len(without) - 1
    return {None: {_FOLD + fold: score + others * (centre - value) for fold, value in without.items()}}
