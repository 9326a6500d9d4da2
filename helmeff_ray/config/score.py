"""The keys of `+sweep=score`."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from helmeff_ray.config.fields import Count, Section

MAX_ENTRIES = 10_000
# OpenAI advises leaving at least 25,000.
REASONING_TOKENS = 32_768
# What follows a comma inside a run entry, as `method=x` does in `mmlu:subject=law,method=x`.
_ARGUMENT = re.compile(r"\w+=")


def is_file_name(entry: str) -> bool:
    return entry.endswith(".conf") or (":" not in entry and any(letter in entry for letter in "./"))


def _entries(value: Any) -> tuple[str, ...]:
    """Commas part both the entries and an entry's arguments, so the command line's split is mended."""
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in listed):
        raise ValueError("takes HELM's run entries, such as mmlu:subject=anatomy, or the path of a run-entries file")
    entries: list[str] = []
    for item in listed:
        is_one_path = item.endswith(".conf") and ":" not in item and ".conf," not in item
        for piece in filter(None, map(str.strip, [item] if is_one_path else item.split(","))):
            if _ARGUMENT.match(piece) and entries and ":" in entries[-1]:
                entries[-1] += f",{piece}"
            else:
                entries.append(piece)
    if not 1 <= len(entries) <= MAX_ENTRIES:
        raise ValueError(f"needs 1 to {MAX_ENTRIES:,} run entries, and has {len(entries):,}")
    return tuple(dict.fromkeys(entries))


class Score(Section):
    entries: Annotated[tuple[str, ...], BeforeValidator(_entries)]
    max_instances: Annotated[int, Field(strict=True, ge=1, le=10_000_000)] = 1000
    # Only a run-entries file's entries with this priority, or a lower number, are scored.
    priority: Annotated[int, Field(strict=True, ge=0)] | None = None
    concurrency: Count = 8
    # With None, the tokenizer's chat template is used if it has one.
    chat_template: Annotated[bool, Field(strict=True)] | None = None
    # The most that a reply may reason before its answer.
    reasoning_tokens: Annotated[int, Field(strict=True, ge=1, le=10_000_000)] = REASONING_TOKENS
    # Whether multiple-choice prompts get HELM's `output_format_instructions=mcqa`.
    format_instructions: Annotated[bool, Field(strict=True)] = False
    # Whether to give a score even where many replies do not answer the question.
    count_unanswered: Annotated[bool, Field(strict=True)] = False
    helm_python: str | None = None
    data_dir: str | None = None
