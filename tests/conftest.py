import contextlib
import gc
import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from helmeff_ray.backends.machine import this_machine

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Ray's workers and the command line find the tests' own backends through PYTHONPATH. Local workers get sys.path.
QUICK_IMPORTS = str(ROOT / "tests/support/quick_imports")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), QUICK_IMPORTS, os.environ.get("PYTHONPATH")]))
sys.path.append(QUICK_IMPORTS)


def _lacks_modules(*names):
    return next((f"{name} is not installed" for name in names if importlib.util.find_spec(name) is None), None)


def _lacks_programs(*names):
    return next((f"{name} is not on the PATH" for name in names if shutil.which(name) is None), None)


def lacks_namespaces():
    if missing := _lacks_programs("unshare", "ip"):
        return missing
    works = subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0
    return None if works else "making a network namespace needs root"


def _lacks_helm():
    return None if (ROOT / ".venv-helm/bin/helm-run").exists() else "HELM is not installed; run `make helm`"


WHY_ABSENT = {
    "vllm": lambda: _lacks_modules("vllm", "helmeff_vllm_cpu"),
    "megatron": lambda: _lacks_modules("megatron"),
    "cluster": lambda: _lacks_modules("ray"),
    "slurm": lambda: _lacks_programs("slurmctld", "slurmd", "sbatch", "munged", "shellcheck") or lacks_namespaces(),
    "llama_cpp": lambda: _lacks_programs("llama-server"),
    "helm": _lacks_helm,
    "browser": lambda: _lacks_programs("chromium") or _lacks_modules("playwright"),
    "slow": lambda: None,
    "gpu": lambda: None if this_machine().gpu else "there is no NVIDIA GPU",
}


def pytest_addoption(parser):
    parser.addoption("--everyday", action="store_true", help="leave out slow tests, and those of heavy components")
    parser.addoption("--extended", action="store_true", help="add the long scenarios that CI has no time for")
    parser.addoption("--no-skips", action="store_true", help="a skipped test fails, unless it is a gpu test")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries hold a million objects, which every garbage collection would otherwise visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    needs = {item: [mark.name for mark in item.iter_markers() if mark.name in WHY_ABSENT] for item in items}

    def is_wanted(item):
        if item.get_closest_marker("extended") and not config.getoption("--extended"):
            return False
        return not (needs[item] and config.getoption("--everyday"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    # The files with heavy tests go first, so that no worker ends alone on a long one.
    heavy = {item.path for item in items if {"vllm", "slurm"} & set(needs[item])}
    long = {item.path for item in items if needs[item]}
    items.sort(key=lambda item: (item.path not in heavy, item.path not in long))
    absent = {name: WHY_ABSENT[name]() for name in {name for item in items for name in needs[item]}}
    for item in items:
        for reason in filter(None, (absent[name] for name in needs[item])):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def shipped_configs_are_composed_once():
    """Hydra takes 0.1 s for each file. Overrides, validation and a user's own files are never cached."""
    from helmeff_ray.config.compose import compose

    trees = {}

    def cached(primary, overrides):
        search_path, choice = overrides
        if os.listdir(search_path.removeprefix("hydra.searchpath=['file://").removesuffix("']")):
            return compose(primary, overrides)
        if (primary, choice) not in trees:
            trees[primary, choice] = pickle.dumps(compose(primary, overrides))
        return pickle.loads(trees[primary, choice])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("helmeff_ray.config.compose.compose", cached)
        yield


@pytest.fixture(scope="session")
def reference():
    folder = Path(os.environ.get("HELMEFF_REFERENCE", "absent"))
    if not folder.is_dir():
        pytest.skip("HELMEFF_REFERENCE is not set; docs/benchmarks.md says where its public data comes from")
    return folder.resolve()


@pytest.fixture(scope="session")
def a100(reference, tmp_path_factory):
    """The paper's 13 logs as a run folder. Tests must leave it as it is."""
    from tests.support.reference import import_a100

    return import_a100(tmp_path_factory.mktemp("imported") / "a100")


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""
    from helmeff_ray.cli.main import main
    from tests.support.commands import Result

    def call(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return Result(code, *capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def shared_ray():
    """One embedded Ray for a module's sweeps, which saves each of them its start."""
    from helmeff_ray.cluster.connection import connect
    from helmeff_ray.config.schema import Cluster

    with connect(Cluster()) as variables, pytest.MonkeyPatch.context() as patch:
        patch.setattr("helmeff_ray.cluster.executor.connect", lambda _: contextlib.nullcontext(variables))
        yield
