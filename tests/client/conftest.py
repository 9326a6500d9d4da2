import asyncio
import os

import pytest

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.client.worker import ApiWorker
from helmeff_ray.targets.assets.texts import load_text
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.load_config import load_config
from tests.support.provider import Provider


@pytest.fixture(autouse=True)
def no_keys_or_proxies(monkeypatch):
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


def measure(words, *cells, key=None):
    """The measurements of one worker, with no Ray."""
    config = load_config(words)
    (target,) = targets_of(config)

    async def work():
        worker = ApiWorker(target, load_text(config.prompts), key)
        try:
            return [(await worker.measure(Cell(*cell))).measured for cell in cells]
        finally:
            await worker.connection.close()

    return asyncio.run(work())
