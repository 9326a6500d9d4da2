import shutil

import pytest

from tests.reporting import browsers
from tests.reporting.runs import *  # noqa: F403


@pytest.fixture(scope="package", params=["chromium", "firefox"])
def shared_tab(request, tmp_path_factory):
    if request.param == "firefox" and not shutil.which("firefox-esr"):
        pytest.skip("firefox-esr is not on the PATH")
    with getattr(browsers, request.param)(tmp_path_factory.mktemp(request.param)) as tab:
        yield tab


@pytest.fixture
def tab(shared_tab):
    """A console error, a dialog or a request to the network fails the test."""
    shared_tab.troubles.clear()
    yield shared_tab
    shared_tab.evaluate("null")
    assert shared_tab.troubles == []
