"""The run entries of a sweep as HELM reads them, and their data."""

import contextlib
import json
import re
import tempfile
from pathlib import Path

from helmeff_ray.config.score import MAX_ENTRIES, Score, is_file_name
from helmeff_ray.errors import InputError
from helmeff_ray.helm.scoring.helm_process import Event, Helm, events_of, shortened
from helmeff_ray.resources import config_groups
from helmeff_ray.targets.assets.cache import fingerprint, remembered, write_to_cache
from helmeff_ray.textfile import read_text

# A model of its own, and not a class of them such as `model=text`.
_NAMED_MODEL = re.compile(r"\bmodel(?:_deployment)?=([\w.-]+/[\w./-]+)")
_INCLUDE = re.compile(r"^\s*include\b", re.MULTILINE)


def listed_entries(helm: Helm, score: Score) -> list[str]:
    """List each entry once, without its model. One that HELM does not know is refused before a server starts."""
    written = [entry for entry in score.entries if not is_file_name(entry)]
    files = {entry: read_text(Path(entry).expanduser()) for entry in score.entries if is_file_name(entry)}
    if any(map(_INCLUDE.search, files.values())):
        raise InputError("score.entries: `include` in a run-entries file is not followed. List each file.")
    question = [str(helm.python), helm.version, written, list(files.values()), score.priority]
    # HELM takes several seconds to start.
    return list(remembered("run_entries", question, lambda: _ask_helm(helm, score, written, files)))


def named_model(score: Score) -> str | None:
    """A model that the entries name, though the sweep's targets take its place."""
    texts = [read_text(Path(entry).expanduser()) if is_file_name(entry) else entry for entry in score.entries]
    found = _NAMED_MODEL.search(" ".join(texts))
    return found[1] if found else None


def _ask_helm(helm: Helm, score: Score, written: list[str], files: dict[str, str]) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="helmeff-entries-") as folder:
        copies = {str(Path(folder, f"{number}.conf")): name for number, name in enumerate(files)}
        for copy, name in copies.items():
            Path(copy).write_text(files[name], encoding="utf-8")  # HELM reads no other encoding, and no BOM.
        task = {"mode": "list", "entries": written, "files": list(copies), "priority": score.priority}
        events = events_of(helm, score, task)
    entries: dict[tuple[str, ...], str] = {}
    for event in events:
        if event["event"] == "unreadable":
            raise InputError(f"{copies[event['file']]} is no run-entries file. HELM says: {shortened(event['words'])}")
        if event.get("mistake"):
            hint = f" For the preset, write score={event['entry']}." * (event["entry"] in config_groups()["score"])
            raise InputError(f"score.entries: {event['entry']}: HELM says: {shortened(event['words'])}.{hint}")
        # Two spellings may give the same runs.
        entries.setdefault(tuple(event.get("runs") or [event["entry"]]), event["entry"])
    if not 1 <= len(entries) <= MAX_ENTRIES:
        of_priority = "" if score.priority is None else f" of priority {score.priority} or less"
        raise InputError(f"score.entries needs 1 to {MAX_ENTRIES:,} run entries, and has {len(entries)}{of_priority}.")
    return list(entries.values())


def scenario_of(entry: str) -> str:
    return re.split("[: ]", entry)[0]


def failure_words(event: Event, helm: Helm) -> str:
    words = shortened(event["words"]).rstrip(".")
    if event["data"]:
        return f"its data is not in {helm.data_dir}, and HELM cannot get it ({words}); see `helmeff fetch`"
    return words if event.get("from_target") else f"HELM says: {words}"


def fetch_data(helm: Helm, score: Score, entries: list[str]) -> dict[str, str]:
    """Returns the reason for each entry that failed."""
    failures = {}
    for event in events_of(helm, score, {"mode": "fetch", "entries": entries}):
        if event["event"] == "failed":
            failures[event["entry"]] = shortened(event["words"])
        elif event["event"] == "finished":
            note_fetched(helm.data_dir, event, score.max_instances)
    return failures


def _mark(data_dir: Path, entry: str) -> Path:
    """Which files a scenario needs is known only to HELM, and only by running it. So each success leaves a mark."""
    return data_dir / "fetched" / f"{fingerprint(entry)}.json"


def note_fetched(data_dir: Path, finished: Event, max_instances: int) -> None:
    with contextlib.suppress(OSError):
        write_to_cache(_mark(data_dir, finished["entry"]), json.dumps({max_instances: finished["requests"]}))


def was_fetched(data_dir: Path, entry: str) -> bool:
    return _mark(data_dir, entry).exists()


def requests_of(data_dir: Path, entry: str, max_instances: int) -> int:
    """Return the requests counted when the entry's data was read. Until then, assume one for each instance."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        return int(json.loads(_mark(data_dir, entry).read_bytes())[str(max_instances)])
    return max_instances
