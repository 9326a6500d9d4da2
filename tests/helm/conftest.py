import asyncio

import pytest

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.helm.scoring.relay import Relay
from helmeff_ray.measure.budget import Allowance
from helmeff_ray.measure.service_job import Access
from helmeff_ray.measure.session import Session
from helmeff_ray.store.ledger import Ledger
from helmeff_ray.targets.load_config import load_config
from tests.helm.exam import KEY, Examinee, write_mmlu


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """HELM's data folder. Its downloads go to a proxy of ours, which refuses them, as a node without internet does."""
    folder = write_mmlu(tmp_path_factory.mktemp("helm-data"))
    # A sentence splitter that knows no abbreviation.
    punkt = folder / "nltk_data/tokenizers/punkt_tab/english"
    punkt.mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"):
        (punkt / name).touch()
    with Examinee() as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in {"http_proxy": proxy.origin, "https_proxy": proxy.origin, "no_proxy": "127.0.0.1"}.items():
            patch.setenv(name, value)
            patch.setenv(name.upper(), value)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("HELM_CREDENTIALS", raising=False)
        yield folder


@pytest.fixture
def ask(examinee, tmp_path):
    def together(dialect, *questions, words=(), **limits):
        """Each one's reply or error."""
        (target,) = targets_of(load_config(examinee.words(f"model.api.backend={dialect}", *words)))

        async def work():
            allowance = Allowance("api", Ledger(tmp_path), **limits)
            relay = Relay(Access(target, KEY, None), Session(allowance))
            try:
                return await asyncio.gather(*map(relay.answer, questions), return_exceptions=True)
            finally:
                await relay.close()

        return asyncio.run(work())

    return together
