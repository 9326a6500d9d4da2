"""One target through HELM's scenarios, from the first that it lacks to the last."""

import asyncio
import contextlib
import hashlib
import json
import logging
import math
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

from helmeff_ray.config.schema import Config
from helmeff_ray.config.secrets import referenced_secrets
from helmeff_ray.errors import InputError
from helmeff_ray.helm import own_suite
from helmeff_ray.helm.runs import LEFT_OUT_FILE
from helmeff_ray.helm.scoring import chat_template
from helmeff_ray.helm.scoring.entries import failure_words, note_fetched
from helmeff_ray.helm.scoring.helm_process import Event, Helm, HelmCrashed, HelmProcess, started
from helmeff_ray.helm.scoring.reasoning import is_plain_answer
from helmeff_ray.helm.scoring.relay import Rejected, Relay
from helmeff_ray.helm.scoring.replies import Replies
from helmeff_ray.helm.scoring.stored import identity_of, outdated_runs, scored_entries, set_aside
from helmeff_ray.measure.budget import Allowance
from helmeff_ray.measure.executor import Executor
from helmeff_ray.measure.job import Ending
from helmeff_ray.measure.recorder import Recorder
from helmeff_ray.measure.sampling.rounds import Standing
from helmeff_ray.measure.service_job import Access, ServiceJob
from helmeff_ray.measure.session import GiveUp, OutOfBudget, Session
from helmeff_ray.store.outputs import log_path
from helmeff_ray.targets.assets.tokenizers import tokenizer_id
from helmeff_ray.targets.dialect import Json, Question
from helmeff_ray.targets.endpoint import OWN_KEY_VARIABLE
from helmeff_ray.targets.prompts import PromptText

log = logging.getLogger(__name__)

_MOST_REASONS = 3
_DEATHS_OF_A_BAD_ENTRY = 2


class ScoreJob(ServiceJob):
    """HELM runs beside the driver, and asks through it."""

    reachable_from_driver = True

    def __init__(
        self,
        helm: Helm,
        entries: list[str],
        recorder: Recorder,
        allowance: Allowance,
        executor: Executor,
        config: Config,
        text: PromptText,
    ) -> None:
        super().__init__(recorder, allowance, executor, config, text)
        assert config.score is not None
        self._helm, self._entries, self._score = helm, entries, config.score
        self._run_dir = self._writer.run_dir.absolute()
        self._folder = own_suite.work_folder(self._run_dir, self.target.name)
        self._scored = scored_entries(self._run_dir, self.target, self._score.max_instances, self._known_outdated())
        self._failures: dict[str, str] = {}
        self._shortfall: str | None = None
        self._session: Session | None = None
        # The entry whose requests were last sent, and how often its server died under each.
        self._asking: str | None = None
        self._deaths = Counter[str]()

    def _known_outdated(self) -> dict[Path, str]:
        """The runs that are known to be outdated without a download. `_task` checks again after it."""
        with contextlib.suppress(InputError):
            tokenizer = chat_template.local_tokenizer(self.target)
            if tokenizer or not tokenizer_id(self.target):
                return self._outdated(chat_template.template_for(self.target, self._score, tokenizer))
        return {}

    def _outdated(self, template: str | None) -> dict[Path, str]:
        label = chat_template.template_label(self.target, template)
        return outdated_runs(self._run_dir, self.target, self._score, label)

    def _set_outdated_aside(self, template: str | None) -> None:
        """Before anything is scored, so that the suite never holds scores that were made in two ways."""
        if outdated := self._outdated(template):
            folder, reason = self._folder / "superseded", next(iter(outdated.values()))
            set_aside(outdated, folder)
            log.warning("%s: runs scored %s are moved to %s.", self.target.name, reason, folder)
            self._scored = scored_entries(self._run_dir, self.target, self._score.max_instances)
            self.record.scores = {}
            self._note_entries()

    @property
    def _missing(self) -> list[str]:
        return [entry for entry in self._entries if entry not in self._scored]

    @property
    def _untried(self) -> list[str]:
        return [entry for entry in self._missing if entry not in self._failures]

    @property
    def finished(self) -> bool:
        return not self._missing

    def progress(self) -> Standing:
        return Standing(len(self._entries) - len(self._missing), len(self._entries))

    def end(self, ending: Ending) -> None:
        super().end(ending)
        self.record.shortfall = self._shortfall
        self._note_entries()

    def _note_entries(self) -> None:
        # A target with no score yet may still be corrected, which one with anything in `scores` may not.
        if self._scored:
            states = {entry: self._failures.get(entry, own_suite.NOT_REACHED) for entry in self._missing}
            self.record.scores = dict.fromkeys(sorted(self._scored), own_suite.SCORED) | states

    async def _use(self, access: Access) -> Ending:
        assert access.target.endpoint is not None
        self._blame_last_death()
        if not self._untried:
            return Ending("failed", self._failure_summary())
        try:
            task = await self._task(access)
        except (OSError, InputError) as error:
            return Ending("failed", str(error))
        if self._session is None:
            # Each line of the ledger waits for the disk, and a server that the sweep started sends no bill.
            keeps_ledger = not self.target.served or math.isfinite(self._allowance.requests)
            requests_per_minute = access.target.endpoint.requests_per_minute
            self._session = Session(self._allowance, requests_per_minute, self._allowance.minutes, keeps_ledger)
        relay = Relay(access, self._session, self._score.reasoning_tokens)
        try:
            hidden, mask = self._hidden_variables(), self._secrets.out_of_log
            async with started(self._helm, self._score, task, self._folder, hidden, mask) as child:
                await self._converse(child, relay)
        except HelmCrashed as error:
            return Ending("failed", f"HELM failed: {error}; see {self._folder / 'helm.log'}")
        except GiveUp as error:
            return Ending("failed", str(error))
        except OutOfBudget as error:
            done, total, _ = self.progress()
            self._shortfall = f"{error}, with {done} of {total} run entries scored; raise it, and resume"
            if not done:
                return Ending("failed", self._shortfall)
        finally:
            await relay.close()
        return Ending("failed", self._failure_summary()) if self._failures else Ending("done")

    def _blame_last_death(self) -> None:
        """Fails an entry that keeps bringing the server down, so that later entries can still run."""
        entry, self._asking = self._asking, None
        if entry is not None and entry in self._untried:
            self._deaths[entry] += 1
            if self._deaths[entry] >= _DEATHS_OF_A_BAD_ENTRY:
                self._failures[entry] = f"its server died each time; see {log_path(self._run_dir, self.target.name)}"

    def _hidden_variables(self) -> list[str]:
        """No endpoint's key reaches HELM, its scenarios' code or its log."""
        named = [keys.key_env for model in self._config.model.values() for keys in (model, *model.variants.values())]
        endpoint = self.target.endpoint
        own = [*endpoint.key_variables, *referenced_secrets([endpoint.url, endpoint.headers])] if endpoint else []
        return [name for name in [*named, *own, OWN_KEY_VARIABLE] if name]

    async def _task(self, access: Access) -> Event:
        assert access.target.endpoint is not None
        folder = await asyncio.to_thread(chat_template.fetched_tokenizer, self.target)
        template = chat_template.template_for(self.target, self._score, folder)
        self._set_outdated_aside(template)
        is_raw, template_advice = chat_template.takes_raw_prompts(self.target), None
        if is_raw and folder is None and self._score.chat_template is None:
            template_advice = f"A chat model needs model.{self.target.model}.tokenizer, or a /chat/completions URL"
        if access.context_tokens and folder is None:
            self.record.warn(f"prompts are not fitted to its context; set model.{self.target.model}.tokenizer for that")
        notes = own_suite.RunNotes(
            target=self.target.name,
            settings=identity_of(self.target),
            dtype=self._writer.run.targets[self.target.name].dtype,
            quantized=self.record.quantized,
            max_instances=self._score.max_instances,
            helm_version=self._helm.version,
            warnings=[f"its prompts had no chat template. {template_advice}"] if template_advice else [],
            chat_template=chat_template.template_label(self.target, template),
            format_instructions=self._score.format_instructions,
            reasoning_tokens=self._score.reasoning_tokens,
        )
        return {
            "mode": "score",
            "entries": self._untried,
            "model": own_suite.helm_model_of(self.target.name),
            "tokenizer": folder and str(folder),
            "context_tokens": access.context_tokens,
            "chat_template": template,
            "template_arguments": access.target.endpoint.body.get("chat_template_kwargs") or {},
            "template_advice": template_advice,
            "is_chat": not is_raw,
            "count_unanswered": self._score.count_unanswered,
            "suite": str(own_suite.suite_folder(self._run_dir)),
            "notes": notes.model_dump(mode="json"),
            "notes_file": own_suite.NOTES_FILE,
            "left_out_file": LEFT_OUT_FILE,
        }

    async def _converse(self, child: HelmProcess, relay: Relay) -> None:
        replies, runs_left = Replies(self._folder / "replies.log"), Counter[str]()
        try:
            async with asyncio.TaskGroup() as answering:
                async for event in child.events():
                    if event["event"] == "question":
                        answering.create_task(self._answer(event, child, relay, replies))
                    elif event["event"] == "running":
                        self._asking = event["entry"]
                    elif event["event"] == "listed":
                        runs_left[event["entry"]] = len(event["runs"])
                    elif event["event"] == "failed":
                        self._failures[event["entry"]] = self._secrets.out_of(failure_words(event, self._helm))
                    elif event["event"] == "finished":
                        note_fetched(self._helm.data_dir, event, self._score.max_instances)
                        runs_left[event["entry"]] -= 1
                        if not runs_left[event["entry"]]:
                            self._scored.add(event["entry"])
                            self._note_entries()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _answer(self, event: Event, child: HelmProcess, relay: Relay, replies: Replies) -> None:
        question = Question(**event["question"])
        asked = [identity_of(self.target), asdict(question), *["with room"] * event["with_room"]]
        key = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()
        reply: Json | None = replies.get(key)
        if reply is None or not self._is_still_valid(reply):
            try:
                reply = await relay.answer(question, event["with_room"], event["context_left"])
                reply |= {"reasoning_tokens": self._score.reasoning_tokens}
            except Rejected as error:
                reply = {"error": self._secrets.out_of(str(error))}
            else:
                replies.add(key, reply)
        child.send(reply | {"number": event["number"]})

    def _is_still_valid(self, reply: Json) -> bool:
        """A stored reply is stale if more room to reason might change it. One without the field had no room."""
        if "reasoning_tokens" in reply:
            return not reply.get("out_of_room") or reply["reasoning_tokens"] == self._score.reasoning_tokens
        return all(map(is_plain_answer, (completion["text"] for completion in reply["completions"])))

    def _failure_summary(self) -> str:
        by_words = defaultdict(list)
        for entry, words in self._failures.items():
            by_words[words].append(entry)
        reasons = [
            f"{first}{f' and {len(others)} more' if others else ''}: {words}"
            for words, (first, *others) in by_words.items()
        ]
        if len(reasons) > _MOST_REASONS:
            reasons[_MOST_REASONS:] = [f"For the rest, see {self._folder / 'helm.log'}"]
        return ". ".join(reasons)
