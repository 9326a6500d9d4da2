"""The keys of a model entry that is measured over HTTP."""

import re
from datetime import date
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import AfterValidator, Field

from helmeff_ray.config.fields import Count, Positive, Section
from helmeff_ray.config.secrets import without_references

_SECRET_NAME = re.compile(r"key|token|auth|secret|cookie|password|signature|^sig$", re.IGNORECASE)
_USE_THE_ENVIRONMENT = "Put the key in an environment variable, and name that in key_env"


def _url(url: str) -> str:
    """No message repeats the URL, which may hold a key."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("must look like https://HOST/v1 or http://HOST:PORT/v1")
    literal_query = parse_qsl(without_references(parts.query))
    if "@" in parts.netloc or any(_SECRET_NAME.search(name) for name, _ in literal_query):
        raise ValueError(f"holds a secret, which would be stored with the run. {_USE_THE_ENVIRONMENT}")
    return parts._replace(path=parts.path.rstrip("/"), fragment="").geturl()


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("is not the name of a header")
    return name


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if _SECRET_NAME.search(_header_name(name)) and without_references(value) == value:
            raise ValueError(f"{name} would be stored with the run. {_USE_THE_ENVIRONMENT}, with key_header={name}")
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"{name} must be one line of ASCII text")
    return headers


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("takes the name of an environment variable, in capitals, and not the key itself")
    return name


class EndpointKeys(Section):
    provider: str | None = None
    url: Annotated[str, AfterValidator(_url)] | None = None
    key_env: Annotated[str, AfterValidator(_variable)] | None = None
    key_header: Annotated[str, AfterValidator(_header_name)] | None = None
    headers: Annotated[dict[str, str], AfterValidator(_headers)] = {}
    body: dict[str, Any] = {}
    stream: bool = True
    # With None, requests ask for ignore_eos, and drop it if the server rejects it.
    force_length: bool | None = None
    output_cap_field: str | None = None
    min_output_tokens: Count | None = None
    requests_per_minute: Positive | None = None
    timeout_s: Annotated[float, Field(strict=True, gt=0, le=86_400)] = 120
    # An optional endpoint is skipped, with a note, unless its key is set and there is a budget.usd.
    optional: bool = False
    # From this day on an optional endpoint is skipped, since its name is gone or means another model.
    retired: date | None = None
