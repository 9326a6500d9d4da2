import asyncio
import os

import pytest

from helmeff_ray.assets.texts import load_text
from helmeff_ray.backends.api.worker import ApiWorker
from helmeff_ray.config.load import load_config
from helmeff_ray.sweep.cells import Cell
from helmeff_ray.verbs.prepare import targets_of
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
