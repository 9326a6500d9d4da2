"""A target that is reached over HTTP, and the cells that it can serve."""

from dataclasses import dataclass
from datetime import date
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from helmeff_ray.config.prices import Price
from helmeff_ray.config.schema import Model
from helmeff_ray.network import is_loopback
from helmeff_ray.targets.cells import Cell, Fate
from helmeff_ray.targets.measurement import Measurement
from helmeff_ray.targets.registry import dialect_of_route
from helmeff_ray.targets.specs import DialectSpec

OWN_KEY_VARIABLE = "HELMEFF_API_KEY"
# Room for cache writes or a tokenizer that is less thrifty than ours, and for a chat template.
_PROMPT_ALLOWANCE, _TEMPLATE_ALLOWANCE = 1.5, 128
# Once the server has counted a prompt of ours, later ones come at least this close to the length asked.
_CALIBRATED_ALLOWANCE = 1.1
# A reply that is not streamed is silent until it ends, and gets `timeout_s` for each so many tokens.
_UNSTREAMED_TOKENS_PER_TIMEOUT = 1000
# Such a request was refused before any work.
_UNBILLED_HTTP_STATUSES = range(300, 500)


@dataclass(frozen=True)
class Endpoint:
    # Without the dialect's route.
    url: str
    # Where the key is looked for, in order. One that the config names must be set.
    key_variables: tuple[str, ...]
    key_required: bool
    key_header: str | None
    headers: dict[str, str]
    body: dict[str, Any]
    stream: bool
    force_length: bool | None
    output_cap_field: str | None
    min_output_tokens: int
    requests_per_minute: float | None
    timeout_s: float
    optional: bool
    price: Price | None
    retired: date | None = None

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    def silence_s(self, output_tokens: int, stream: bool) -> float:
        """How long a request may go without data."""
        return self.timeout_s * (1 if stream else max(1, output_tokens / _UNSTREAMED_TOKENS_PER_TIMEOUT))

    def longest_request_s(self, output_tokens: int) -> float:
        """A request that has not timed out has ended by then, even if each event came at the last moment."""
        return self.timeout_s * (output_tokens + 2)

    def billed_usd(self, measured: Measurement, was_sent: bool, completions: int = 1) -> float | None:
        """None without a price, and where it is not known, as for a stream that was cut."""
        if self.price is None:
            return None
        if measured.prompt_tokens:
            output_tokens = (measured.output_tokens or 0) * completions
            cached, written = measured.cached_tokens or 0, measured.cache_write_tokens or 0
            return float(self.price.of(measured.prompt_tokens, output_tokens, cached, written))
        return 0.0 if not was_sent or measured.http_status in _UNBILLED_HTTP_STATUSES else None

    def most_usd(self, cell: Cell, calibrated: bool = True) -> float:
        """The most that one request of this cell should cost; 0 without a price."""
        return float(self.most_usd_of(cell.prompt_tokens, cell.output_tokens * cell.completions, calibrated))

    def most_usd_of(self, prompt_tokens: Any, output_tokens: Any, calibrated: bool = True) -> Any:
        """Takes numbers or arrays. A length that the server has not confirmed may reach a dearer tier."""
        if self.price is None:
            return 0.0
        longest = _PROMPT_ALLOWANCE * prompt_tokens + _TEMPLATE_ALLOWANCE
        likely = _CALIBRATED_ALLOWANCE * prompt_tokens + _TEMPLATE_ALLOWANCE
        fresh, output, _, write = self.price.usd_per_token(likely if calibrated else longest)
        return np.maximum(longest * fresh, likely * write) + output_tokens * output

    @property
    def is_paid(self) -> bool:
        """Without a price, a remote host counts as paid if it has TLS or a key of its own."""
        if self.price:
            return bool(self.price.of(1, 1) > 0)
        return (self.key_required or self.url.startswith("https")) and not is_loopback(self.url)


def endpoint_of(model: Model, dialect: DialectSpec) -> Endpoint:
    assert model.url is not None
    parts = urlsplit(model.url)
    if routed := dialect_of_route(parts.path):
        parts = parts._replace(path=parts.path.removesuffix(routed.route))
    force_length = model.force_length
    if force_length is None and not dialect.may_force_length:
        force_length = False
    return Endpoint(
        url=parts.geturl(),
        key_variables=(model.key_env or OWN_KEY_VARIABLE,),
        key_required=model.key_env is not None,
        key_header=model.key_header,
        headers=model.headers,
        body=model.body,
        stream=model.stream,
        force_length=force_length,
        output_cap_field=model.output_cap_field if dialect.may_rename_cap else None,
        min_output_tokens=model.min_output_tokens or dialect.least_output_tokens,
        requests_per_minute=model.requests_per_minute,
        timeout_s=model.timeout_s,
        optional=model.optional,
        price=model.price,
        retired=model.retired,
    )


def served_as(cell: Cell, dialect: DialectSpec, endpoint: Endpoint) -> Fate:
    if cell.batch_size > 1:
        return Fate(None, "an API takes one prompt at a time; see load.concurrency")
    if cell.completions > 1 and not dialect.several_completions:
        return Fate(None, f"{dialect.name} gives one completion only")
    return at_least(cell, endpoint.min_output_tokens)


def at_least(cell: Cell, least_output_tokens: int) -> Fate:
    if cell.output_tokens >= least_output_tokens:
        return Fate(cell)
    longer = cell._replace(output_tokens=least_output_tokens)
    return Fate(longer, f"measured at the API's least output cap, {least_output_tokens}")
