"""A target's secrets go to its workers, and are taken out of whatever comes back."""

import os
from dataclasses import replace
from typing import Any

from helmeff_ray.client.keys import without_secrets
from helmeff_ray.config.secrets import concealed, key_variables, referenced_secrets, revealed
from helmeff_ray.masking import is_telling, masked
from helmeff_ray.targets.endpoint import Endpoint
from helmeff_ray.targets.target import Target


class Secrets:
    def __init__(self, target: Target, config: dict[str, Any]) -> None:
        self._values = referenced_secrets(target.settings())
        self._server_keys: list[str] = []
        # A process that we start inherits the other targets' secrets too, whatever their variables are called.
        keys = [os.environ.get(name, "").strip() for name in key_variables(config)]
        self._of_the_run = list(filter(is_telling, [*keys, *referenced_secrets(config).values()]))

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
        return without_secrets(self.out_of_log(text), [*self._values.values(), *self._server_keys])

    def out_of_log(self, lines: str) -> str:
        """It does not look for a secret's middle or end: searching megabytes for those would hold the driver up."""
        return masked(lines, [*self._values.values(), *self._server_keys, *self._of_the_run])

    def out_of_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return concealed(settings, self._values)
