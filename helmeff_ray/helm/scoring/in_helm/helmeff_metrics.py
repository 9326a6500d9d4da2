# mypy: disable-error-code="import-not-found,misc"
"""HELM's metrics, less those that need a service which is not set up, and again with instances left out."""

from collections import defaultdict
from typing import Any

from helm.benchmark.adaptation.scenario_state import ScenarioState
from helm.benchmark.metrics.evaluate_instances_metric import EvaluateInstancesMetric
from helm.benchmark.metrics.metric import MetricInterface, MetricResult, add_context, create_metric
from helm.benchmark.metrics.metric_name import MetricContext
from helm.benchmark.metrics.metric_service import MetricService

# The jackknife's groups. More would narrow its interval by little, and each runs the metric again.
_FOLDS = 10
# By a word in the name of a metric's class: the key of HELM's credentials that sets it up, and what that is for.
_SERVICES = {
    "toxicity": ("perspectiveApiKey", "the Perspective API"),
    "critique": ("critiqueType", "people or a model to judge it"),
}


class NotSetUp(Exception):
    pass


def _require(service: str, credentials: Any) -> None:
    key, what = _SERVICES[service]
    if not credentials.get(key, None):
        raise NotSetUp(f"it needs {what}; set {key} in HELM_CREDENTIALS")


class GuardedService(MetricService):
    """Some metrics reach a service without saying so in their name."""

    credentials: Any = {}

    def get_toxicity_scores(self, request: Any) -> Any:
        _require("toxicity", self.credentials)
        return super().get_toxicity_scores(request)

    def make_critique_request(self, request: Any) -> Any:
        _require("critique", self.credentials)
        return super().make_critique_request(request)


class Findings:
    """What the metrics and annotators of one HELM run found or skipped."""

    def __init__(self) -> None:
        # Why each metric was skipped.
        self.skipped: dict[str, str] = {}
        self.left_out: dict[int, list[Any]] = defaultdict(list)
        # Why its annotators did not run, if they did not.
        self.unjudged: str | None = None


class Watched(MetricInterface):
    """Made before any request is sent, so that a missing package costs nothing."""

    def __init__(self, spec: Any, credentials: Any, findings: Findings) -> None:
        self._name, self._findings, self._metric = spec.class_name.rpartition(".")[2], findings, None
        try:
            for service in (word for word in _SERVICES if word in self._name.lower()):
                _require(service, credentials)
        except NotSetUp as reason:
            findings.skipped[self._name] = str(reason)
        else:
            self._metric = create_metric(spec)

    def __repr__(self) -> str:
        return self._name

    def evaluate(self, state: ScenarioState, *arguments: Any) -> MetricResult:
        if self._metric is None:
            return MetricResult([], [])
        try:
            result = self._metric.evaluate(state, *arguments)
        except Exception as error:
            reason = str(error) if isinstance(error, NotSetUp) else self._findings.unjudged
            if reason is None:
                raise
            self._findings.skipped[self._name] = reason
            return MetricResult([], [])
        self._leave_out_folds(state, result, arguments)
        return result

    def _leave_out_folds(self, state: ScenarioState, result: MetricResult, arguments: tuple[Any, ...]) -> None:
        """Calibration, bias and F1 over classes are not means over instances, so their uncertainty comes from these."""
        folds = _folds(state)
        is_calibrated = any(stat.name.name == "ece_10_bin" for stat in result.aggregated_stats)
        for fold in sorted(set(folds.values())):
            kept = {instance for instance, own in folds.items() if own != fold}
            if isinstance(self._metric, EvaluateInstancesMetric):
                asked = [
                    one for one in state.request_states if one.instance.id in kept and not one.instance.perturbation
                ]
                again = self._metric.evaluate(ScenarioState(state.adapter_spec, asked), *arguments)
                self._findings.left_out[fold] += again.aggregated_stats
            elif is_calibrated:
                self._findings.left_out[fold] += _calibration(result, kept)


def _folds(state: ScenarioState) -> dict[str, int]:
    """Split the instances into folds. Targets that ran the same instances get the same folds."""
    by_split = defaultdict(set)
    for instance in state.instances:
        by_split[instance.split].add(instance.id)
    return {name: index % _FOLDS for names in by_split.values() for index, name in enumerate(sorted(names))}


def _calibration(result: MetricResult, instances: set[str]) -> list[Any]:
    from helm.benchmark.metrics.basic_metrics import compute_calibration_metrics

    groups: dict[tuple[int, Any], dict[str, list[Any]]] = defaultdict(dict)
    for entry in result.per_instance_stats:
        if entry.instance_id in instances and entry.stats and not entry.perturbation:
            context = MetricContext.from_metric_name(entry.stats[0].name)
            groups[entry.train_trial_index, context][entry.instance_id] = entry.stats
    return [
        add_context(stat, context) for (_, context), own in groups.items() for stat in compute_calibration_metrics(own)
    ]
