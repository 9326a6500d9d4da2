"""A merge is all or nothing, at whichever file operation it is killed or the disk fills."""

import errno
import itertools
import json
import os
import shutil
import sys

import pytest

import helmeff_ray
from helmeff_ray.errors import InputError
from helmeff_ray.importers.merging import Merge
from helmeff_ray.store.run import Run
from helmeff_ray.store.writer import RunWriter
from tests.importers.test_merging import loaded
from tests.support.known import grid_samples, run_of, table_of

CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.utime", "os.truncate"}
KILLED, REFUSED = 9, 2


def merge(sources, out):
    """The writes of `import`, without the fit that follows them."""
    with RunWriter(out) as writer:
        merging = Merge(writer.manifest, out, writer.run.trials())
        merging.add_runs(sources)
        merging.save(writer)


def merge_with_fault(sources, out, fault, at):
    """In a process of its own. Returns its exit code, which is 0 only if it had fewer operations than `at`."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    done = 0

    def before(event, arguments):
        nonlocal done
        if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            done += 1
            if done == at and fault == "kill":
                os._exit(KILLED)
            if done == at or (done > at and fault == "stays full"):
                raise OSError(errno.ENOSPC, "No space left on device")

    code = 1
    try:
        sys.addaudithook(before)
        merge(sources, out)
        code = REFUSED if done >= at else 0
    except (InputError, OSError):
        code = REFUSED
    finally:
        os._exit(code)


def contents(run):
    """As the next command finds it."""
    if not (run / "manifest.json").exists():
        return None
    Run.open(run)
    paths = [path.relative_to(run) for path in run.rglob("*")]
    found = {
        str(path): (run / path).read_bytes() if (run / path).is_file() else None
        for path in paths
        if not any(part.startswith(".") for part in path.parts)
    }
    return found | {"manifest.json": json.loads(found["manifest.json"]) | {"created": None}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    grids = [run_of(folder / name, table_of(grid_samples(seed), target=name)) for seed, name in enumerate("gh")]
    helmeff_ray.import_([loaded(folder / "one"), grids[0]], out=folder / "earlier")
    return folder / "earlier", [loaded(folder / "two", 0.5), grids[1]]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
@pytest.mark.parametrize(("fault", "into"), [("kill", "new"), ("kill", "old"), ("full", "old"), ("stays full", "old")])
def test_a_fault_at_any_operation_leaves_all_or_nothing(runs, tmp_path, fault, into):
    earlier, sources = runs

    def fresh(name):
        return shutil.copytree(earlier, tmp_path / name) if into == "old" else tmp_path / name

    before = contents(whole := fresh("whole"))
    merge(sources, whole)
    after, outcomes = contents(whole), []
    assert after["spending.jsonl"].count(b"usd") == (2 if into == "old" else 1) and "model.json" not in after
    for at in itertools.count(1):
        code = merge_with_fault(sources, out := fresh(str(at)), fault, at)
        if code == 0:
            break
        assert code == (KILLED if fault == "kill" else REFUSED)
        outcomes.append(contents(out) == after)
        if not outcomes[-1]:
            assert contents(out) == before, at
            merge(sources, out)
            assert contents(out) == after, at
    assert outcomes.count(False) > 20 and True in outcomes
