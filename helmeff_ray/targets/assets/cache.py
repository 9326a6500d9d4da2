"""The folder for files that can be made or fetched again."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("helmeff_ray")


def write_to_cache(path: Path, text: str) -> None:
    """Whole or not at all, since several workers may write and read it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.part")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def remembered(subject: str, question: Any, work_out: Callable[[], Any]) -> Any:
    """A JSON value that is slow to work out. A cache that is damaged or read-only costs only that time."""
    path = cache_folder() / subject / f"{fingerprint(question)}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    answer = work_out()
    with contextlib.suppress(OSError):
        write_to_cache(path, json.dumps(answer))
    return answer
