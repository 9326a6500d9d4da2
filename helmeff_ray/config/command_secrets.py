"""Whether a command has a secret written out: after a flag, in an assignment, or inside a script, JSON or a URL."""

import itertools
import re
from collections.abc import Iterator, Sequence

from helmeff_ray.masking import OPAQUE, URL_PASSWORD, is_secret_name, is_telling

# What is filled in later, and so is not stored: a reference, {key}, or a shell's variable or substitution.
_FILLED_IN = re.compile(r"\$\{oc\.env:\w+\}|\$\{\w+(:?\?[^}]*|:?-(\$\w+)?)?\}|\$\([^)]*\)|`[^`]*`|\$\w+|\{\w+\}")
_PLACEHOLDER = "\x01"
_TOKEN = re.compile(r"""[;&|<>]+|[^\s"'\\;&|\[\],]+""")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?")
_VALUE = r"""(?=(?:(?i:bearer|basic|token) +)?(?P<value>[^\s"'\\;&|}\]]*))"""
_NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"
_PAIRS = (
    re.compile(rf"""{_NAME}=\\*["']?{_VALUE}"""),
    # In JSON, YAML or a header, but not in a URL's HOST:PORT.
    re.compile(rf"""(?<![/@]){_NAME}(?:\\*["']\s*)?:(?!//)\s*\[?\s*\\*["']?{_VALUE}"""),
)
_URL_USER = re.compile(r"://([^/\s:@]+)@")
# As curl takes them. Docker's UID:GID and USER:GROUP do not mix letters and digits at this length.
_USER_AND_PASSWORD = re.compile(r"""(?<!\S)(?:-u|--user|--proxy-user)[ =]["']?[^\s:]+:(?=\S*\d)(?=\S*[A-Za-z])\S{6}""")
_LOGIN = re.compile(r"(?<!\S)login(?!\S)")
_LOGIN_USER = re.compile(r"(?<!\S)(-u|--user(name)?)[ =]\S+")
# The secret flags of vLLM, SGLang, TGI and llama.cpp. argparse takes any unambiguous beginning of a flag.
_SECRET_FLAGS = ("api-key", "admin-api-key", "hf-token", "hf-api-token", "ssl-keyfile-password")
_SHORT_SECRET_FLAGS = ("hft",)
# Under these names even a number or a file's name is a secret.
_ALWAYS_SECRET = re.compile(r"api[_-]?key|secret|passw|(hf|auth|access|api)[_-]?token", re.IGNORECASE)
_SWITCH = re.compile(r"true|false|null|none|yes|no|on|off|bearer|basic|token|", re.IGNORECASE)
_NUMBER_OR_FILE = re.compile(r"-?\d{1,6}(\.\d+)?|(\.{0,2}|~)/.*|.*\.(pem|key|crt|json|txt)")
# Code that fetches the secret, such as os.environ["KEY"].
_EXPRESSION = re.compile(r"[A-Za-z_][\w.]*[\[(]")


def holds_secret(words: Sequence[str]) -> bool:
    text = " ".join(_FILLED_IN.sub(_PLACEHOLDER, word) or _PLACEHOLDER for word in words)
    pairs = ((found["name"].lstrip("-"), found["value"]) for pattern in _PAIRS for found in pattern.finditer(text))
    return (
        any(is_secret_name(name) and _is_written_out(name, value) for name, value in pairs)
        or any(is_secret_option(name, value) for name, value in _flags(text))
        or any(password.strip(_PLACEHOLDER) for password in URL_PASSWORD.findall(text))
        or any(map(OPAQUE.search, _URL_USER.findall(text)))
        or bool(_USER_AND_PASSWORD.search(text))
        or any(map(_logs_in_with_secret, re.split(r";|&&|\|\||(?<!\\)\n", text)))
    )


def is_opaque_word(word: str) -> bool:
    """Whether the word looks like a random secret. A path or a hub id does not."""
    return "/" not in word and bool(OPAQUE.search(word))


def _logs_in_with_secret(pipeline: str) -> bool:
    """`docker login`, `wandb login` and the like take a secret after -p, by position, or from a pipe."""
    words = _TOKEN.findall(_LOGIN_USER.sub("", pipeline))
    return bool(_LOGIN.search(pipeline)) and any(
        (is_opaque_word(word) and "." not in word) or (flag == "-p" and _is_written_out("password", word))
        for flag, word in itertools.pairwise(words)
    )


def is_secret_option(name: str, value: str) -> bool:
    """Whether --NAME VALUE passes a secret, with NAME whole or abbreviated."""
    if is_secret_name(name) or name in _SHORT_SECRET_FLAGS:
        return _is_written_out(name, value)
    spelled = name.lower().replace("_", "-")
    for flag in _SECRET_FLAGS:
        if len(spelled) > 1 and flag.startswith(spelled) and _is_written_out(spelled, value):
            # --api-k can mean nothing else. --api and --hf may be flags of their own, so their value decides.
            is_certain = len(spelled) > flag.rindex("-") + 1
            if is_certain or (is_telling(value) and not re.search(r"[/.:]|^[a-z]+$", value)):
                return True
    return False


def _flags(text: str) -> Iterator[tuple[str, str]]:
    """Each flag with its first value, and with any later one that is opaque, since --api-key takes several."""
    tokens = _TOKEN.findall(text)
    for index, token in enumerate(tokens):
        if flag := _FLAG.fullmatch(token):
            following = itertools.islice(tokens, index + 1, None)
            values = list(itertools.takewhile(lambda word: not re.match(r"--|-\w{1,3}$|[;&|<>]", word), following))
            first, *others = [flag[2], *values] if flag[2] else values or [""]
            yield flag[1], first
            yield from ((flag[1], other) for other in others if is_opaque_word(other))


def _is_written_out(name: str, value: str) -> bool:
    literal = value.replace(_PLACEHOLDER, "").strip(",)")
    if _SWITCH.fullmatch(literal) or _EXPRESSION.match(literal) or literal.startswith(("{", "<")):
        return False
    return bool(_ALWAYS_SECRET.search(name)) or not _NUMBER_OR_FILE.fullmatch(literal)
