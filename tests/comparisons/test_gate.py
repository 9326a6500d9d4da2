"""What `compare --fail-above` fails on, beyond prefill and decode as a whole."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import helmeff_ray
from benchmarks.gate import cells_of, simulate
from tests.release.folders import edited_manifest
from tests.support.known import grid_samples, run_of, table_of, truth

CELLS = cells_of([1])
PROMPT, OUTPUT, _ = CELLS.T


def regressions(base, new, limit=5):
    return [row for row in helmeff_ray.compare(base, new, fail_above=limit).to_pylist() if row["regression"]]


def trials(seed, target="m", batch_size=1, status="ok", **options):
    return table_of(
        grid_samples(seed, **{"noise": 0.01} | options), target=target, batch_size=batch_size, status=status
    )


def failing(table, where, status):
    return table.drop_columns("status").append_column("status", pc.if_else(where, status, table["status"]))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return run_of(tmp_path_factory.mktemp("gate") / "base", trials(1), trials(2, batch_size=32))


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("drifting"), np.random.default_rng(0)
    speeds = (0.96, 0.98, 1, 1.02, 1.04)
    return [simulate(folder / str(speed), chance, CELLS, speed, drift=0) for speed in speeds]


def test_a_batch_size_that_runs_out_of_memory_is_named(cli, base, tmp_path):
    new = run_of(tmp_path / "new", trials(3), trials(4, batch_size=32, status="out_of_memory"))
    (row,) = regressions(base, new)
    assert (row["verdict"], row["cells"], row["batch_size"], row["error"]) == ("lost", "batch 32", 32, "out of memory")
    result = cli("compare", base, new, "--fail-above", 5)
    assert result.code == 1 and "REGRESSION, lost: out of memory" in result.out
    assert cli("compare", base, new).code == 0
    assert regressions(new, base) == regressions(new, new) == []


@pytest.mark.parametrize("lengths_given", [True, False])
def test_cells_lost_to_errors_are_named(base, tmp_path, lengths_given):
    large = trials(4, batch_size=32)
    lost = pc.equal(large["prompt_tokens"], 1024)
    large = failing(large, lost, "error")
    if not lengths_given:
        large = large.set_column(1, "output_tokens", pc.if_else(lost, None, large["output_tokens"]))
    (row,) = regressions(base, run_of(tmp_path / "new", trials(3), large))
    assert (row["verdict"], row["cells"]) == ("lost", "prompt 1,024, batch 32")


def test_a_cell_that_the_sweep_skipped_is_lost_and_one_never_asked_for_is_a_warning(cli, base, tmp_path):
    new = run_of(tmp_path / "new", trials(3))
    result = cli("compare", base, new, "--fail-above", 5)
    assert result.code == 0 and "not compared at batch 32" in result.err
    with edited_manifest(new) as stored:
        stored["targets"]["m"]["skipped_cells"] = {"too long": ["p1024-o64-b32"]}
    assert [row["error"] for row in regressions(base, new)] == ["too long"]


def test_many_more_failures_fail_the_gate_and_one_does_not(base, tmp_path):
    table = trials(3, repeats=10)
    rows = np.arange(len(table))
    often = run_of(tmp_path / "often", failing(table, pa.array(rows % 5 == 0), "error"))
    once = run_of(tmp_path / "once", failing(table, pa.array(rows == 0), "error"))
    (row,) = regressions(base, often)
    assert row["verdict"] == "more failures" and "20% of its attempts" in row["error"]
    assert regressions(base, once) == []


def test_dead_and_missing_targets_fail_the_gate(cli, tmp_path):
    base = run_of(tmp_path / "base", *(trials(1, name) for name in "abc"))
    new = run_of(tmp_path / "new", trials(1, "a"), trials(1, "b", status="error"))
    assert {row["target"]: row["verdict"] for row in regressions(base, new)} == {"b": "failed", "c": "missing"}
    all_dead = run_of(tmp_path / "dead", trials(1, "a", status="error"))
    result = cli("compare", base, all_dead, "--fail-above", 5)
    assert result.code == 1 and "80 of 80 attempts failed" in result.out
    # A lone survivor under another name does not stand in for the target that died.
    renamed = run_of(tmp_path / "renamed", trials(1, "a", status="error"), trials(1, "z"))
    assert [row["target"] for row in regressions(run_of(tmp_path / "a", trials(1, "a")), renamed)] == ["a"]


@pytest.mark.parametrize(("repeats", "noise"), [(3, 0.01), (1, 0.005)])
def test_slower_long_prompts_are_named_though_the_mean_is_under_the_limit(tmp_path, repeats, noise):
    def slower(prompt, output):
        return truth(prompt, output) * np.where(prompt >= 1536, 1.15, 1)

    grid = {"prompts": (1, 16, 32, 64, 256, 512, 768, 1024, 1536, 1920), "repeats": repeats, "noise": noise}
    base, new = run_of(tmp_path / "a", trials(1, **grid)), run_of(tmp_path / "b", trials(2, model=slower, **grid))
    (row,) = [row for row in regressions(base, new) if row["cells"]]
    assert row["cells"] == "prompt ≥ 1,536" and row["low_percent"] < 15 < row["high_percent"]
    assert regressions(base, new, limit=20) == regressions(new, base) == []


@pytest.mark.parametrize(
    ("slow", "name"),
    [
        (PROMPT == 1024, "prompt 1,024"),
        (np.isin(np.arange(16), [1, 6, 8, 15]), "p16-o8, p256-o32, p512-o1, p1024-o64"),
    ],
)
def test_a_confined_slow_down_shows_on_a_faster_machine(baselines, tmp_path, slow, name):
    new = simulate(tmp_path / "new", np.random.default_rng(1), CELLS, 0.96 * np.where(slow, 1.1, 1), drift=0)
    (row,) = regressions(baselines, new)
    assert row["cells"] == name and row["change_percent"] == pytest.approx(10, abs=3)
    assert row["drift_percent"] == pytest.approx(-4, abs=1)


def test_baselines_tell_drift_from_a_regression_and_one_says_that_it_cannot(cli, baselines, tmp_path):
    drifted, slower, partly_faster = (
        simulate(tmp_path / str(seed), np.random.default_rng(seed), CELLS, factors, drift=0)
        for seed, factors in enumerate([1.07, 1.2, np.where(OUTPUT > 1, 0.7, 1.03)])
    )
    result = cli("compare", *baselines, drifted, "--fail-above", 5)
    assert result.code == 0 and "between 5 baseline runs" in result.out and "single runs" not in result.out + result.err
    assert {row["phase"] for row in regressions(baselines, slower)} == {"prefill", "decode"}
    assert regressions(baselines, partly_faster) == []
    alone = cli("compare", baselines[2], drifted, "--fail-above", 5)
    assert alone.code == 1 and "single runs cannot tell a uniform change from a slower machine" in alone.out
    assert "given twice" in cli("compare", *baselines, baselines[0], drifted).err


def test_adaptive_runs_with_other_cells(tmp_path):
    chance = np.random.default_rng(0)
    factors = [1, 1, 1, 1, np.where(PROMPT == 1024, 1.25, 1)]
    *bases, same, slower = (
        simulate(tmp_path / str(run), chance, CELLS, factor, "adaptive") for run, factor in enumerate(factors)
    )
    assert regressions(bases, same) == []
    assert "prompt 1,024" in [row["cells"] for row in regressions(bases, slower)]


def test_a_provider_is_judged_by_its_floor_and_not_its_queue(tmp_path):
    def run(seed, mean_wait_s, factor=1):
        samples = grid_samples(seed, 0.002, 8, lambda p, o: truth(p, o) * factor ** (p == 1024), outputs=(16, 64))
        waits = np.random.default_rng(seed).exponential(mean_wait_s, len(samples))
        table = table_of(replace(samples, runtime_s=samples.runtime_s + waits), target="m")
        return run_of(tmp_path / str(seed), table, kind="denoised")

    base = run(0, 0.01)
    assert regressions(base, run(1, 0.04)) == []
    named = [row["cells"] for row in regressions(base, run(2, 0.01, 1.2)) if row["cells"]]
    assert named and all(cells.startswith("prompt 1,024") for cells in named)


def test_either_runs_unstable_timing_is_repeated(cli, base, tmp_path):
    noisy = run_of(tmp_path / "noisy", trials(3, noise=0.1))
    for runs in ((base, noisy), (noisy, base)):
        assert f"in {noisy}, unstable timings" in cli("compare", *runs).err
    assert "unstable" not in cli("compare", base, base).err


def test_the_same_software_is_said_only_where_it_is_recorded(cli, tmp_path):
    runs = [run_of(tmp_path / name, trials(1), device="A100") for name in "ab"]
    shown = cli("compare", *runs).out
    assert "the same software" not in shown and "no record says whether its software changed" in shown
    for run in runs:
        with edited_manifest(run) as stored:
            stored["targets"]["m"]["environment"]["versions"] = {"torch": "2.9"}
    assert "m: the same software and hardware" in cli("compare", *runs).out
