"""An endpoint's key: read from the environment, and kept out of every text."""

import os
import re
from collections.abc import Iterable

from helmeff_ray.errors import InputError
from helmeff_ray.masking import MASK, TELLING_LENGTH
from helmeff_ray.targets.endpoint import Endpoint


def read_key(endpoint: Endpoint) -> str | None:
    for name in endpoint.key_variables:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name} holds characters that no key has. Copy it again.")
            return key
    return None


def without_secrets(text: str, secrets: Iterable[str | None]) -> str:
    """Servers quote a wrong key, whole or in part. Any word that shares a stretch with one is replaced."""
    for secret in filter(None, secrets):
        size = min(len(secret), TELLING_LENGTH)
        stretches = "|".join(re.escape(secret[start : start + size]) for start in range(len(secret) - size + 1))
        edge = r"[\w*.-]*" if size == TELLING_LENGTH else r"\b"
        text = re.sub(rf"{edge}(?:{stretches}){edge}", MASK, text)
    return text
