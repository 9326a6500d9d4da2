# mypy: disable-error-code="import-not-found,misc"
"""Checks that a target's replies are answers. One that gives none is stopped at its first few, and gets no score."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import helmeff_model
from helm.benchmark.adaptation.adapter_spec import ADAPT_MULTIPLE_CHOICE_JOINT
from helm.benchmark.executor import ExecutorError
from helm.benchmark.metrics.evaluate_reference_metrics import _apply_output_mapping_pattern
from helmeff_link import link

ANSWERED, NO_CHOICE, EMPTY, FILTERED, OUT_OF_ROOM = "answered", "no_choice", "empty", "filtered", "out_of_room"
# So many replies in a row, before any answer, stop a target. Reasoning up to the limit is the most expensive kind.
_FIRST_REPLIES = {NO_CHOICE: 8, EMPTY: 8, FILTERED: 8, OUT_OF_ROOM: 3}
# A run with a larger share of such replies has no score. HELM counts them all against the model, but the limit on
# reasoning is ours. Judgements.
_MOST_UNANSWERED, _MOST_OUT_OF_ROOM = 0.9, 0.1
# HELM reads "The answer is B" as wrong, so a chat model's score would measure its wording. The share of such replies
# that is allowed is larger in a run's first few, where it varies more by chance.
_MOST_NO_CHOICE, _MOST_NO_CHOICE_IN_SAMPLE, _SAMPLE = 0.1, 0.25, 20
_ESCAPE = "score.count_unanswered=true counts them as wrong"


def _outcome(state: Any, adapter: Any) -> str:
    noted = helmeff_model.outcomes.get(state.request.prompt, {})
    if special := next((name for name in (FILTERED, OUT_OF_ROOM) if noted.get(name)), None):
        return special
    text = state.result.completions[0].text.strip()
    if adapter.method != ADAPT_MULTIPLE_CHOICE_JOINT:
        return ANSWERED if any(one.text.strip() for one in state.result.completions) else EMPTY
    if adapter.output_mapping_pattern:
        text = _apply_output_mapping_pattern(adapter.output_mapping_pattern, text)
    return ANSWERED if text in state.output_mapping else NO_CHOICE


def _no_score(outcome: str, replies: str) -> ExecutorError:
    room = link.task["notes"]["reasoning_tokens"]
    instruct = "" if link.task["notes"]["format_instructions"] else "score.format_instructions=true asks for a letter; "
    template = f"{link.task['template_advice']}; " if link.task["template_advice"] else ""
    words = {
        NO_CHOICE: f"named none of the choices. {template}{instruct}",
        EMPTY: f"were empty. {template}stop=none in the entry lets a reply begin with a line break; ",
        FILTERED: "were blocked by a content filter. ",
        OUT_OF_ROOM: f"ended while it was still reasoning. Raise score.reasoning_tokens from {room}, and its context "
        "or the output cap in its `body` if that is lower; ",
    }
    return ExecutorError(f"no score, since {replies} {words[outcome]}{_ESCAPE}")


def _require_answers(counts: Counter[str]) -> None:
    total = counts.total()
    if counts[OUT_OF_ROOM] > _MOST_OUT_OF_ROOM * total:
        outcome = OUT_OF_ROOM
    elif total - counts[ANSWERED] > _MOST_UNANSWERED * total:
        ((outcome, _),) = counts.most_common(1)
    else:
        return
    raise _no_score(outcome, f"{counts[outcome]} of its {total} replies")


def _reasoned() -> bool:
    return any(noted.get("reasoned") for noted in helmeff_model.outcomes.values())


class CheckedExecutor:
    """Takes the place of the `execute` of HELM's executor."""

    def __init__(self, execute: Callable[[Any], Any], process: Callable[[Any], Any]) -> None:
        self._execute, self._process = execute, process
        # By adaptation method: what the first replies were, as long as none was an answer.
        self._first: dict[str, Counter[str]] = {}
        self._has_tried_room = False
        # The cure changes every multiple-choice prompt, so none is sent after this error.
        self._wording_error: ExecutorError | None = None
        # How many requests of the last run had each outcome.
        self.counts: Counter[str] = Counter()

    def __call__(self, scenario_state: Any) -> Any:
        adapter = scenario_state.adapter_spec
        self._try_first([one for one in scenario_state.request_states if not one.request.echo_prompt], adapter)
        # The driver keeps every reply, so the first ones are not sent again.
        if adapter.method == ADAPT_MULTIPLE_CHOICE_JOINT:
            if self._wording_error:
                raise self._wording_error
            sample = self._execute(replace(scenario_state, request_states=scenario_state.request_states[:_SAMPLE]))
            self._require_letters(sample, _MOST_NO_CHOICE_IN_SAMPLE)
        scenario_state = self._execute(scenario_state)
        asked = [one for one in scenario_state.request_states if not one.request.echo_prompt]
        self.counts = Counter(_outcome(one, adapter) for one in asked)
        if not link.task["count_unanswered"]:
            _require_answers(self.counts)
        self._require_letters(scenario_state, _MOST_NO_CHOICE)
        if _reasoned():
            # An answer after reasoning has no log-probability, so calibration would be of some instances only.
            for one in asked:
                one.result.completions[:] = [replace(output, logprob=0) for output in one.result.completions]
        return scenario_state

    def _require_letters(self, scenario_state: Any, most_share: float) -> None:
        """Stops a model that may be a chat model, was not asked for a single letter, and often gives none."""
        task, states = link.task, scenario_state.request_states
        may_chat = task["is_chat"] or task["template_advice"] or _reasoned()
        if may_chat and not (task["count_unanswered"] or task["notes"]["format_instructions"]):
            count = sum(_outcome(one, scenario_state.adapter_spec) == NO_CHOICE for one in states)
            if count > max(1, most_share * len(states)):
                self._wording_error = _no_score(NO_CHOICE, f"{count} of {len(states)} replies")
                raise self._wording_error

    def _try_first(self, states: list[Any], adapter: Any) -> None:
        """One at a time, until one is answered."""
        seen = self._first.setdefault(adapter.method, Counter())
        for state in states:
            if seen[ANSWERED]:
                return
            self._stop_if_hopeless(seen)
            outcome = _outcome(self._process(state), adapter)
            # A free-text reply from a chat server does not show whether it is an answer.
            is_opaque = adapter.method != ADAPT_MULTIPLE_CHOICE_JOINT and link.task["is_chat"]
            if (outcome in (NO_CHOICE, EMPTY) or (outcome == ANSWERED and is_opaque)) and self._reasons_unmarked(state):
                outcome = _outcome(self._process(state), adapter)
            seen[outcome] += 1
            if link.task["count_unanswered"]:
                seen[ANSWERED] += 1

    def _stop_if_hopeless(self, seen: Counter[str]) -> None:
        for outcome, count in _FIRST_REPLIES.items():
            if seen[outcome] >= count:
                raise _no_score(outcome, f"its first {count} replies")

    def _reasons_unmarked(self, state: Any) -> bool:
        """Where the server's template opens the reasoning, only the closing tag of a long reply shows it."""
        if self._has_tried_room or helmeff_model.outcomes[state.request.prompt].get("reasoned"):
            return False
        self._has_tried_room = helmeff_model.with_room = True
        try:
            self._process(state)
        except ExecutorError:  # The server takes no longer request.
            helmeff_model.with_room = False
        else:
            helmeff_model.with_room = bool(helmeff_model.outcomes[state.request.prompt].get("reasoned"))
        return helmeff_model.with_room
