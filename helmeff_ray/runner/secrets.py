"""A target's secrets go to its workers, and are taken out of whatever comes back."""

from dataclasses import replace
from typing import Any

from helmeff_ray.backends.api.keys import without_secrets
from helmeff_ray.config.secrets import concealed, referenced_secrets, revealed
from helmeff_ray.sweep.endpoint import Endpoint
from helmeff_ray.sweep.target import Target


class Secrets:
    def __init__(self, target: Target) -> None:
        self._values = referenced_secrets(target.settings())
        self._server_keys: list[str] = []

    def add(self, server_key: str) -> None:
        self._server_keys.append(server_key)

    def revealed_in(self, target: Target) -> Target:
        target = replace(target, engine=revealed(target.engine, self._values))
        if served := target.served:
            command = tuple(revealed(list(served.command), self._values))
            return replace(target, served=replace(served, command=command, endpoint=self._revealed(served.endpoint)))
        return replace(target, endpoint=self._revealed(target.endpoint)) if target.endpoint else target

    def _revealed(self, endpoint: Endpoint) -> Endpoint:
        sent = {name: revealed(getattr(endpoint, name), self._values) for name in ("url", "headers", "body")}
        return replace(endpoint, **sent)

    def out_of(self, text: str) -> str:
        return without_secrets(text, [*self._values.values(), *self._server_keys])

    def out_of_log(self, text: str) -> str:
        """Whole secrets only: searching megabytes for their parts would hold the driver up."""
        for secret in filter(None, [*self._values.values(), *self._server_keys]):
            text = text.replace(secret, "[key]")
        return text

    def out_of_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return concealed(settings, self._values)
