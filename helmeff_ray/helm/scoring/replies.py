"""replies.log: what a target has answered, so that a resume neither waits nor pays for it again."""

import contextlib
import json
from pathlib import Path

from helmeff_ray.errors import Stopped
from helmeff_ray.targets.dialect import Json


class Replies:
    def __init__(self, path: Path) -> None:
        self._path = path
        # Where each one's line begins. The lines themselves can come to gigabytes.
        self._offsets: dict[str, int] = {}
        if path.exists():
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    self._offsets[line.partition(b" ")[0].decode(errors="replace")] = offset
                    offset += len(line)

    def get(self, key: str) -> Json | None:
        if key in self._offsets:
            with self._path.open("rb") as file, contextlib.suppress(ValueError):  # A crash cut it short.
                file.seek(self._offsets[key])
                return dict(json.loads(file.readline().partition(b" ")[2]))
        return None

    def add(self, key: str, reply: Json) -> None:
        try:
            with self._path.open("ab") as file:
                offset = file.tell() + 1
                file.write(f"\n{key} {json.dumps(reply)}".encode())
        except OSError as error:
            raise Stopped(f"Cannot write to {self._path}: {error.strerror}.") from error
        self._offsets[key] = offset
