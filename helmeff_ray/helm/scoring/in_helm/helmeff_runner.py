# mypy: disable-error-code="import-not-found,misc"
"""HELM's runner, with each run moved into the suite once it is whole, and each failure told to the driver."""

import json
import os
import shutil
import traceback
from pathlib import Path
from typing import Any

import helm.benchmark.runner
import helmeff_model
from helm.benchmark.augmentations.data_augmenter import create_data_augmenter
from helm.benchmark.executor import ExecutorError
from helm.benchmark.runner import Runner
from helm.benchmark.scenarios.scenario import EVAL_SPLITS, create_scenario, get_scenario_cache_path
from helm.clients.auto_client import AutoClient
from helm.common.general import asdict_without_nones, get_credentials
from helm.proxy.retry import NonRetriableException
from helmeff_link import link
from helmeff_metrics import Findings, GuardedService, Watched
from helmeff_replies import CheckedExecutor
from helmeff_schemas import notes_on_groups

_REQUESTS_PER_CHOICE = {
    "multiple_choice_separate_original": 1,
    "multiple_choice_separate_calibrated": 2,
    "ranking_binary": 1,
}

# By the name of a run: its entry, and how many runs that has.
origins: dict[str, tuple[str, int]] = {}


def own_words(error: BaseException) -> str:
    """HELM appends the whole request to some errors, and NLTK frames its own in asterisks."""
    words = " ".join(str(error).partition(" Request: Request(")[0].replace("**", "").split())
    return words if isinstance(error, ExecutorError) else f"{type(error).__name__}: {words}"


def _requests(run_spec: Any, instances: list[Any]) -> int:
    """Count the requests for `plan`. The count is too high where HELM leaves out a perturbation that does nothing."""
    adapter, augmenter = run_spec.adapter_spec, run_spec.data_augmenter_spec
    asked = [instance for instance in instances if instance.split in (adapter.eval_splits or EVAL_SPLITS)]
    each = _REQUESTS_PER_CHOICE.get(adapter.method, 0) * max(len(instance.references) for instance in asked) or 1
    forms = 1 + len(augmenter.perturbation_specs) * augmenter.seeds_per_instance
    return min(len(asked), adapter.max_eval_instances) * each * forms * adapter.num_train_trials


class NoData(Exception):
    pass


class ReportingRunner(Runner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._credentials = get_credentials(self.executor.execution_spec.local_path)
        self.metric_service = GuardedService(self.executor.context)
        self.metric_service.credentials = self._credentials
        self._findings = Findings()
        self._checked = CheckedExecutor(self.executor.execute, self.executor.process)
        self._annotate = self.annotator_executor.execute
        self.executor.execute, self.annotator_executor.execute = self._checked, self._judged_if_set_up

    def _get_run_path(self, run_spec: Any) -> str:
        return os.path.abspath("unfinished")

    def run_all(self, run_specs: list[Any]) -> None:
        for run_spec in run_specs:
            entry = origins[run_spec.name][0]
            try:
                scenario = self._prepared(run_spec)
                if link.task["mode"] == "score":
                    link.tell("running", entry=entry)
                    self._run_and_keep(run_spec, scenario)
            except Exception as error:
                traceback.print_exc()
                is_data, from_target = isinstance(error, NoData), isinstance(error, ExecutorError)
                words = str(error) if is_data else own_words(error)
                link.tell("failed", entry=entry, words=words, data=is_data, from_target=from_target)
            else:
                link.tell("finished", entry=entry, requests=_requests(run_spec, scenario.get_instances(None)))

    def _prepared(self, run_spec: Any) -> Any:
        """Gets all that the run will download or import, and gives its scenario."""
        self._findings = Findings()
        try:
            scenario = create_scenario(run_spec.scenario_spec)
            instances = scenario.get_instances(get_scenario_cache_path(self.output_path, scenario.name))
            create_data_augmenter(run_spec.data_augmenter_spec)
        except OSError as error:
            raise NoData(own_words(error)) from error
        splits = run_spec.adapter_spec.eval_splits or EVAL_SPLITS
        if not any(instance.split in splits for instance in instances):
            raise ValueError(f"its data has no instance in the {' or '.join(splits)} split")
        metrics = iter([Watched(spec, self._credentials, self._findings) for spec in run_spec.metric_specs])
        # The runner makes both itself. Reading some scenarios takes minutes, so it is handed those made here.
        scenario.get_instances = lambda _: instances
        helm.benchmark.runner.create_scenario = lambda _: scenario
        helm.benchmark.runner.create_metric = lambda _: next(metrics)
        return scenario

    def _run_and_keep(self, run_spec: Any, scenario: Any) -> None:
        unfinished, kept = Path(self._get_run_path(run_spec)), Path(link.task["suite"], run_spec.name.replace("/", "_"))
        shutil.rmtree(unfinished, ignore_errors=True)
        helmeff_model.warnings.clear()
        helmeff_model.counted_by_server.clear()
        helmeff_model.outcomes.clear()
        self.run_one(run_spec)
        entry, runs = origins[run_spec.name]
        notes = link.task["notes"] | notes_on_groups(run_spec, scenario) | {"entry": entry, "runs_of_entry": runs}
        notes |= {"skipped": self._findings.skipped, "warnings": [*notes["warnings"], *helmeff_model.warnings]}
        reasoned = any(outcome["reasoned"] for outcome in helmeff_model.outcomes.values())
        notes |= {"replies": self._checked.counts, "reasoned": reasoned}
        left_out = {
            fold: [asdict_without_nones(stat) for stat in stats] for fold, stats in self._findings.left_out.items()
        }
        (unfinished / link.task["left_out_file"]).write_text(json.dumps(left_out))
        (unfinished / link.task["notes_file"]).write_text(json.dumps(notes, indent=1))
        kept.parent.mkdir(parents=True, exist_ok=True)
        if kept.exists():
            shutil.rmtree("replaced", ignore_errors=True)
            kept.rename("replaced")
        unfinished.rename(kept)
        shutil.rmtree("replaced", ignore_errors=True)

    def _judged_if_set_up(self, state: Any) -> Any:
        """Some annotators go on without a judge that fails, so it is the attempt that counts, and not an error."""
        original = AutoClient.make_request

        def guarded(client: Any, request: Any) -> Any:
            # HELM looks a key up by the deployment's host, as in openaiApiKey, or under `deployments`.
            host = request.model_deployment.partition("/")[0]
            if any(key.startswith((host, "deployments")) for key in self._credentials):
                return original(client, request)
            reason = f"it needs {request.model_deployment} as a judge; set {host}ApiKey in HELM_CREDENTIALS"
            self._findings.unjudged = self._findings.unjudged or reason
            raise NonRetriableException(reason)

        AutoClient.make_request = guarded
        try:
            annotated = self._annotate(state)
        except Exception:
            if self._findings.unjudged is None:
                raise
        finally:
            AutoClient.make_request = original
        return state if self._findings.unjudged else annotated
