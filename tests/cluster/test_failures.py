"""Seeded faults on a real cluster: 24 in all, every kind with every seed."""

import itertools
import random
from collections import Counter

import psutil
import pytest

from tests.support import stand_in
from tests.support.commands import assert_each_trial_once, finish, manifest, rows, running, start, timed, wait_for
from tests.support.ray_cluster import local_cluster

pytestmark = pytest.mark.cluster

NAMES = (f"n{number}" for number in itertools.count(3))
REPEATS = 60


@pytest.fixture(scope="module")
def cluster():
    with local_cluster({"n1": 2, "n2": 2}) as local:
        yield local


def workers(notes):
    pids = {event["pid"] for event in stand_in.events(notes)}
    return running(psutil.Process(pid) for pid in pids if psutil.pid_exists(pid))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in (1, 2, 3))])
def test_no_finished_trial_is_lost_or_repeated(cluster, tmp_path, seed):
    chance = random.Random(seed)
    run, piped, single = tmp_path / "run", tmp_path / "piped", tmp_path / "single"
    words = [
        cluster.word,
        f"run_dir={run}",
        f"seed={seed}",
        *stand_in.only("piped", folder=piped, oom_at=chance.choice([16, 64, 256])),
        "model.piped.pp=2",
        "model.piped.spread_stages=true",
        *stand_in.entry("single", folder=single),
        "grid.output_tokens=50",
        f"sampling.repeats={REPEATS}",
        "cluster.trial_timeout_s=3",
        "cluster.max_restarts=6",
    ]
    stand_in.inject(single, "die", after=chance.randrange(40))
    driver, seen = start(*words), {}

    def await_progress():
        def count():
            return sum(row["target"] == "piped" for row in timed(run))

        loads = len(manifest(run)["targets"]["piped"]["loads"]) if seen else 0
        wait_for(lambda: any(row["target"] == "piped" and row["load"] >= loads for row in timed(run)), "a new load")
        seen.update({row["trial_id"]: row for row in timed(run)})
        assert count() < 2 * REPEATS, "the sweep ended before its faults did"

    await_progress()
    for fault in chance.sample(["die", "hang", "node", "driver"], 4):
        if fault == "node":
            cluster.lose(chance.choice(sorted(cluster.nodes)))
            cluster.add(next(NAMES), 2)
        elif fault == "driver":
            driver.kill()
            finish(driver)
            wait_for(lambda: cluster.idle() and not workers(piped) and not workers(single), "the clean-up", 60)
            driver = start(*words)
        else:
            stand_in.inject(piped, fault, rank=chance.randrange(2))
        await_progress()

    result = finish(driver)
    assert result.code == 0, result.err
    assert_each_trial_once(run, 5 * REPEATS)
    stored = {row["trial_id"]: row for row in timed(run)}
    assert all(stored[trial_id] == row for trial_id, row in seen.items())
    statuses = Counter((row["target"], row["status"]) for row in rows(run))
    assert all(statuses["piped", status] for status in ("out_of_memory", "timeout", "crashed")), statuses
    assert not list(single.glob("*.fault"))
    warmed = {(row["target"], row["load"], row["prompt_tokens"]) for row in rows(run) if row["warmup"]}
    assert all((row["target"], row["load"], row["prompt_tokens"]) in warmed for row in stored.values())
    wait_for(lambda: cluster.idle() and not workers(piped) and not workers(single), "the clean-up", 30)


def test_restarts_are_bounded(cluster, cli, tmp_path):
    for _ in range(5):
        stand_in.inject(tmp_path / "notes", "die", after=2)
    result = cli(
        cluster.word, *stand_in.only(folder=tmp_path / "notes"), "cluster.max_restarts=2", f"run_dir={tmp_path}/run"
    )
    assert result.code == 1 and "gave up after 2 restarts" in result.out
    assert len(manifest(tmp_path / "run")["targets"]["fake"]["loads"]) == 3
    wait_for(cluster.idle, "every GPU to be released", 20)


def test_after_a_lost_node_a_target_waits_for_the_layout_that_it_began_with(cluster, tmp_path):
    run = tmp_path / "run"
    # The wait is long enough for a grant on the node, made before Ray knows that it is lost, to run out.
    layout = ["model.fake.pp=2", "model.fake.spread_stages=true", "cluster.wait_s=25"]
    driver = start(cluster.word, *stand_in.only(), *layout, "sampling.repeats=4000", f"run_dir={run}")
    wait_for(lambda: timed(run), "the first trial")
    cluster.lose(min(cluster.nodes))
    try:
        result = finish(driver)
    finally:
        cluster.add(next(NAMES), 2)
    assert result.code == 1 and "on 2 nodes, as it began" in " ".join((result.out + result.err).split())
