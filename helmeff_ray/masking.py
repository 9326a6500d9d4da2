"""Recognize the secrets in this process's environment, and mask them in text that is stored or printed."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote, unquote

MASK = "[key]"
# A shorter key is a stand-in, such as "x" or "none".
TELLING_LENGTH = 8
# An error or a log line may be cut short inside a secret, so this much of its beginning gives it away.
_TELLING_PREFIX = 12

# Matched by its last word, so that max_tokens, token_s and tokenizer are not secrets.
_SECRET_NAME = re.compile(
    r"(^|[_.-])(key|token|auth|authorization|credentials?|signature|sig|pat|pass|passphrase)$"
    r"|(api[_-]?keys?|secret|password|passwd|(api|auth|access|hf)token)$|[a-z](?-i:Key|Token)$",
    re.IGNORECASE,
)
_HARMLESS_NAME = re.compile(
    r"(cache|idempotency|sort|routing|public)[_-]?key$|(bos|eos|pad|unk|sep|stop|end)[_-]token$"
    r"|(^|[_.-])(max|min|per|first|image|video|audio|mask|start)[_-]token$|^(no|disable|skip)[_-]",
    re.IGNORECASE,
)
# Such a word elsewhere in a name, as in OPENAI_API_KEY_2, marks a secret only if the value is opaque too.
_SECRET_WORD = re.compile(r"key|token|secret|passw|_pwd|auth|credential|cookie", re.IGNORECASE)
# A long stretch of letters and digits, as no name or number has.
OPAQUE = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12,}")
PROVIDER_KEY = re.compile(r"(?<![\w/.-])(sk-|hf_|gsk_|xai-|AIza|gh[pous]_|eyJ)(?=[\w.-]*[A-Z\d])[\w.-]{16,}")
URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
# A mix of letters and digits is telling at a shorter length than a plain word is.
_SHORT_PASSWORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{6,}")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def is_telling(value: str) -> bool:
    """Whether it is unlikely to occur in other text by chance."""
    return len(value) >= TELLING_LENGTH or bool(_SHORT_PASSWORD.match(value))


@functools.cache
def _secrets_in(name: str, value: str) -> tuple[str, ...]:
    found = [spelling for password in URL_PASSWORD.findall(value) for spelling in (password, unquote(password))]
    is_named = is_secret_name(name) or (_SECRET_WORD.search(name) and OPAQUE.search(value))
    is_location = value.startswith(("http://", "https://")) or (value.startswith("/") and os.path.exists(value))
    if is_named and not is_location:
        found += map(str.strip, value.splitlines())  # Logs are masked line by line.
    return tuple(filter(is_telling, found))


def environment_secrets() -> list[str]:
    """The values of variables that are named as secrets, and the passwords in URLs, such as a proxy's."""
    return [secret for name, value in os.environ.items() for secret in _secrets_in(name, value)]


def masked(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide `secrets`. By default, hide the environment's secrets and anything shaped like a provider's key."""
    spellings = {
        spelling
        for secret in filter(None, [*secrets, *environment_secrets()])
        for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1])
    }
    # The longest go first, and whole ones before cut ones, since one secret may contain or begin like another.
    by_length = sorted(spellings, key=len, reverse=True)
    for spelling in by_length:
        text = text.replace(spelling, MASK)
    for spelling in by_length:
        if spelling[:_TELLING_PREFIX] in text:
            for length in range(len(spelling) - 1, _TELLING_PREFIX - 1, -1):
                text = text.replace(spelling[:length], MASK)
    return PROVIDER_KEY.sub(MASK, text)


class LogMask:
    """Masks a log that arrives in pieces. An unfinished line is held back, since it may end inside a secret."""

    def __init__(self, mask: Callable[[str], str] = masked) -> None:
        self._mask, self._unfinished = mask, ""

    def feed(self, text: str, final: bool = False) -> str:
        text = self._unfinished + text
        end = len(text) if final else max(text.rfind("\n"), text.rfind("\r")) + 1
        self._unfinished = text[end:]
        return self._mask(text[:end]) if end else ""
