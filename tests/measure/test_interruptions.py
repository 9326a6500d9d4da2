"""The real command, stopped in the ways that happen."""

import os
import shlex
import signal
import subprocess
import time

import psutil
import pytest

from tests.conftest import lacks_namespaces
from tests.support import stand_in
from tests.support.commands import (
    HELMEFF,
    assert_each_trial_once,
    finish,
    helmeff,
    rows,
    running,
    start,
    timed,
    wait_for,
)

pytestmark = pytest.mark.cluster


def test_kill_9_then_ctrl_c_then_the_same_command_finishes(tmp_path):
    run, notes = tmp_path / "run", tmp_path / "notes"
    words = [*stand_in.only(folder=notes), "sampling.repeats=90", f"run_dir={run}"]

    driver = start(*words)
    wait_for(lambda: len(rows(run)) > 150, "rows on disk")
    children = psutil.Process(driver.pid).children(recursive=True)
    killed_at = time.time()
    driver.kill()
    wait_for(lambda: not running(children), "every actor and Ray process to end", 20)
    finish(driver)
    finished = [event["at"] for event in stand_in.events(notes) if event["event"] == "trial"]
    assert len(rows(run)) >= sum(at < killed_at - 2 for at in finished)

    kept, driver = len(timed(run)), start(*words)
    wait_for(lambda: len(timed(run)) > kept, "the resume")
    children = psutil.Process(driver.pid).children(recursive=True)
    os.killpg(driver.pid, signal.SIGINT)
    result = finish(driver)
    assert result.code == 75
    assert "To resume: helmeff" in result.err and "Traceback" not in result.err
    wait_for(lambda: not running(children), "every actor and Ray process to end", 30)

    assert helmeff(*words).code == 0
    assert_each_trial_once(run, 810)


def test_a_full_disk_stops_cleanly_and_resumes(tmp_path):
    if reason := lacks_namespaces():
        pytest.skip(reason)
    disk, copy = tmp_path / "disk", tmp_path / "copy"
    disk.mkdir()
    sweep = shlex.join([*HELMEFF, *stand_in.only(), "sampling.repeats=80", f"run_dir={disk}/run"])
    script = f"""mount -t tmpfs -o size=40k tmpfs {disk}; {sweep}; echo "first $?"
        mount -o remount,size=9m {disk}; {sweep}; echo "second $?"; cp -r {disk}/run {copy}"""
    result = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True)
    assert "first 75" in result.stdout and "second 0" in result.stdout
    assert "No space left on device" in result.stderr and "Traceback" not in result.stderr
    assert_each_trial_once(copy, 720)
