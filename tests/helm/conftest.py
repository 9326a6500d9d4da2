import pytest

from tests.helm.exam import Examinee, write_mmlu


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
