"""What lives in the process of a load client."""

import os
import time
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import psutil

from helmeff_ray.backends.servers.limits import stated_limits
from helmeff_ray.runner.hosts import EndpointHost

if TYPE_CHECKING:
    import pyarrow as pa

    from helmeff_ray.backends.load.client import Count, Share


class LoadHost(EndpointHost):
    times_from_first_byte = False

    def cores(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1

    def limits(self, key: str | None) -> dict[str, int]:
        url = urlsplit(self._worker.endpoint.url)
        return stated_limits(f"{url.scheme}://{url.netloc}{url.path.removesuffix('/v1')}", key)

    def template_tokens(self) -> int:
        return self._worker.prompts.template_tokens

    def prepare(self, share: "Share") -> None:
        from helmeff_ray.backends.load.client import Player  # The driver need not wait for aiohttp.

        self._player = self._in_loop(lambda: Player(self._worker, share))

    def start(self, at: float) -> None:
        self._in_loop(lambda: self._player.start(at))

    def clock(self) -> float:
        return time.time()

    def count(self, stop: bool) -> "Count":
        if stop:
            self._in_loop(self._player.stop)
        return self._in_loop(self._player.count)

    def take_rows(self) -> "pa.Table | None":
        return self._player.rows.take_some()
