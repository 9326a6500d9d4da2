import json

import numpy as np
import pytest

import helmeff_ray
from helmeff_ray.workload.workload import Workload
from tests.support.commands import manifest
from tests.support.known import grid_samples, run_of, table_of, truth

REQUEST = ["--prompt-tokens", 500, "--output-tokens", 50]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def target(name, batch_size, tp, factor=1):
        samples = grid_samples(tp, 0.002, model=lambda prompt, output: factor * truth(prompt, output, batch_size))
        return table_of(samples, target=name, batch_size=batch_size, tp=tp)

    tables = [target("slow", 1, 1, factor=2), target("fast", 1, 4), target("fast", 16, 4)]
    return run_of(tmp_path_factory.mktemp("predict") / "run", *tables, device="NVIDIA A100-SXM4-80GB")


def test_targets_are_ranked_with_dollars_and_energy(cli, run):
    fast, slow = cli("predict", run, *REQUEST, "--format", "json").json
    seconds = truth(500, 50)
    assert (fast["target"], slow["target"], fast["price_date"]) == ("fast", "slow", "2026-11")
    expected = {"runtime_s": seconds, "tokens_per_s": 50 / seconds, "gpu_s": 4 * seconds, "energy_j": 1600 * seconds}
    assert {name: fast[name] for name in expected} == pytest.approx(expected, rel=0.005)
    assert fast["cost_usd"] == pytest.approx(4 * seconds * 3.43 / 3600, rel=0.005)
    shown = cli("predict", run, *REQUEST).out
    assert "not by a loaded server" in shown and "estimate from rated power" in shown and "2026-11" in shown


def test_a_batch_size_between_two_measured_ones_shares_its_cost(cli, run):
    result = cli("predict", run, *REQUEST, "--batch-size", 4, "--format", "json")
    (row,) = result.json
    assert row["runtime_s"] == pytest.approx(truth(500, 50, 4), rel=0.005) and not row["extrapolated"]
    assert row["gpu_s"] == pytest.approx(row["runtime_s"])
    assert "slow: no answer, since it was measured only at batch size 1" in result.err


def test_own_prices_and_measured_power_win(run, tmp_path):
    (tmp_path / "prices.yaml").write_text("A100: {usd_per_hour: 1.8, date: 2026-01-31}\nslow: {watts: 90}\n")
    request = {"prompt_tokens": 500, "output_tokens": 50}
    fast, slow = helmeff_ray.predict(run, prices=tmp_path / "prices.yaml", **request).to_pylist()
    assert (fast["cost_usd"], fast["price_date"]) == (pytest.approx(fast["gpu_s"] / 2000), "2026-01-31")
    assert slow["energy_j"] == pytest.approx(90 * slow["runtime_s"])
    assert helmeff_ray.predict(run, gpu_usd_per_hour=1, **request)["price_date"].to_pylist() == [None, None]

    metered = run_of(tmp_path / "metered", table_of(grid_samples(0), target="m"), device="A100")
    stored = manifest(metered)
    stored["targets"]["m"]["loads"] = [{"energy_j": 2500, "measuring_s": 10}]
    (metered / "manifest.json").write_text(json.dumps(stored))
    (metered / "model.json").unlink()
    (row,) = helmeff_ray.predict(metered, **request).to_pylist()
    assert (row["energy_j"], row["energy_source"]) == (pytest.approx(250 * row["runtime_s"]), "measured power")


def test_a_workload_is_the_sum_of_its_requests_in_their_order(cli, run, tmp_path):
    (tmp_path / "w.csv").write_text("prompt_tokens,output_tokens\n900,9\n20,0\n900,9\n9000,2\n")
    words = ["predict", run, "--target", "slow", "--workload", tmp_path / "w.csv", "--format", "json"]
    each, (total,) = cli(*words, "--per-request").json, cli(*words).json
    assert [(row["prompt_tokens"], row["extrapolated"]) for row in each] == [(900, 0), (20, 0), (900, 0), (9000, 1)]
    assert (total["requests"], total["extrapolated_requests"]) == (4, 1)
    assert total["total_runtime_s"] == pytest.approx(sum(row["runtime_s"] for row in each))
    assert total["total_cost_usd"] == pytest.approx(sum(row["cost_usd"] for row in each))
    assert cli(*words[:-1], "csv").out.startswith('"target","requests"')


@pytest.mark.parametrize("heading", ["count", "Num Requests"])
def test_a_row_stands_for_its_count_of_requests(cli, run, tmp_path, heading):
    (tmp_path / "w.csv").write_text(f'prompt_tokens,output_tokens,{heading}\n100,10,"3,000"\n9,9,0\n500,50,40000000\n')
    words = ["predict", run, "--target", "fast", "--workload", tmp_path / "w.csv", "--format", "json"]
    result = cli(*words)
    (total,) = result.json
    assert (total["requests"], total["total_prompt_tokens"]) == (40_003_000, 20_000_300_000)
    assert total["total_runtime_s"] == pytest.approx(3000 * truth(100, 10) + 4e7 * truth(500, 50), rel=0.005)
    assert "1 of 3 rows was skipped" in result.err
    assert [row["requests"] for row in cli(*words, "--per-request").json] == [3000, 40_000_000]


@pytest.mark.parametrize("longest", [(9, 0), (2**16 - 1, 2**15 - 1), (2**16 - 1, 2**16 - 1), (10**7, 10**7)])
def test_like_requests_are_counted_whatever_their_lengths(longest):
    requests = Workload(*np.array([longest, (3, 0), longest, (3, 0), longest], np.int32).T).distinct()
    entries = zip(requests.prompt_tokens, requests.output_tokens, requests.counts, strict=True)
    assert list(entries) == [(3, 0, 2), (*longest, 3)]


def test_each_row_is_priced_at_its_own_batch_size(cli, run, tmp_path):
    (tmp_path / "w.csv").write_text("prompt_tokens,output_tokens,batch_size\n500,50,16\n500,50,1\n500,50,\n")
    words = ["predict", run, "--workload", tmp_path / "w.csv", "--batch-size", 4, "--format", "json"]
    result, each = cli(*words), cli(*words, "--per-request").json
    assert [row["batch_size"] for row in each] == [16, 1, 4]
    assert [row["runtime_s"] for row in each] == pytest.approx([truth(500, 50, size) for size in (16, 1, 4)], rel=0.005)
    (total,) = result.json
    assert total["total_runtime_s"] == pytest.approx(sum(row["runtime_s"] / row["batch_size"] for row in each))
    assert total["total_cost_usd"] == pytest.approx(sum(row["cost_usd"] for row in each))
    assert (total["min_batch_size"], total["batch_size"]) == (1, 16)
    assert "not at --batch-size 4" in result.err and "slow: no answer" in result.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--prompt-tokens", 5], "--output-tokens"),
        (["--prompt-tokens", 0, "--output-tokens", 5], "from 1 to"),
        (["--prompt-tokens", 10**30, "--output-tokens", 5], "from 1 to"),
        ([*REQUEST, "--workload", "x.csv"], "or else --workload"),
        ([*REQUEST, "--per-request"], "go with --workload"),
        ([*REQUEST, "--target", "fats"], "Did you mean fast?"),
        ([*REQUEST, "--target", "slow", "--completions", 2], "measured only"),
        ([*REQUEST, "--gpu-usd-per-hour", "nan"], "0 or more"),
        (["--workload", "absent.csv"], "Cannot read absent.csv"),
    ],
)
def test_bad_questions_are_named(cli, run, words, cause):
    result = cli("predict", run, *words)
    assert result.code == 2 and cause in result.err


def test_too_little_data_gives_a_message_and_no_number(cli, tmp_path):
    run = run_of(tmp_path / "run", table_of(grid_samples(0, repeats=1, prompts=[16], outputs=[1, 8])))
    for result in (cli("fit", run), cli("predict", run, *REQUEST)):
        assert result.code == 2 and "2 good trials cannot show" in result.err


def test_lengths_that_always_rose_together_answer_only_for_such_requests(cli, tmp_path):
    tables = [table_of(grid_samples(0, prompts=[length], outputs=[length])) for length in (128, 256, 1024)]
    run = run_of(tmp_path / "run", *tables)
    (row,) = helmeff_ray.predict(run, prompt_tokens=512, output_tokens=512).to_pylist()
    assert row["runtime_s"] == pytest.approx(truth(512, 512), rel=0.05)
    assert "cannot tell prefill from decode" in cli("predict", run, *REQUEST).err
