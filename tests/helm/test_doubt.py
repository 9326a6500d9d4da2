"""Scores' intervals, variants' differences and the frontier, against known truths."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import helmeff_ray
from helmeff_ray.api.tradeoff import own_scores
from helmeff_ray.comparisons.frontier import Point, Standing, standings
from helmeff_ray.comparisons.score_intervals import Interval, Sample, Stratum, difference, interval_of
from helmeff_ray.helm.runs import LEFT_OUT_FILE
from tests.helm.suites import answers, instance, scored_run, stat, write_run
from tests.support.known import grid_samples, run_of, table_of, truth


def sample(*strata, is_share=True):
    return Sample({key: Stratum(1, dict(enumerate(own))) for key, own in enumerate(strata)}, is_share)


def right(count, of):
    return [1] * count + [0] * (of - count)


@pytest.mark.parametrize(("count", "of"), [(0, 1), (1, 9), (0, 20), (20, 20), (613, 1000)])
def test_right_or_wrong_answers_get_wilsons_interval(count, of):
    expected = stats.binomtest(count, of).proportion_ci(method="wilson")
    assert interval_of(sample(right(count, of))) == pytest.approx(expected)


def test_values_without_bounds_get_students_intervals():
    first, second = np.random.default_rng(0).normal(5, 2, (2, 12))
    assert interval_of(sample(first, is_share=False)) == pytest.approx(
        stats.ttest_1samp(first, 0).confidence_interval()
    )
    change = difference(sample(first, is_share=False), sample(second, is_share=False))
    assert change.interval == pytest.approx(stats.ttest_rel(second, first).confidence_interval())
    assert interval_of(sample([3.0], is_share=False)) is None


def test_intervals_over_unequal_subjects_hold_the_truth_and_are_not_much_wider_than_needed():
    chance = np.random.default_rng(1)
    shares, sizes = np.array([0.2, 0.5, 0.7, 0.95]), [10, 30, 100, 200]
    held = 0
    for _ in range(400):
        low, high = interval_of(sample(*(chance.random(n) < p for p, n in zip(shares, sizes, strict=True))))
        held += low <= shares.mean() <= high
    assert 0.93 <= held / 400 <= 0.985


@pytest.mark.parametrize(("lost", "of"), [(0, 1), (4, 4), (5, 5), (6, 6), (5, 100), (7, 100), (12, 1000)])
def test_a_difference_is_noise_when_the_exact_sign_test_says_so(lost, of):
    change = difference(sample(right(of, of)), sample(right(of - lost, of)))
    assert change.value == pytest.approx(-lost / of)
    assert change.is_noise == (lost == 0 or stats.binomtest(0, lost).pvalue > 0.05)


def test_the_frontier_drops_only_what_is_beaten_beyond_doubt():
    def point(cost, count, margin=0.01):
        return Point(cost, count / 200, Interval(cost - margin, cost + margin), sample(right(count, 200)))

    leader = point(1, 120)
    points = [leader, point(2, 118), point(2, 100), point(1.1, 100, margin=0.2), point(3, 160)]
    unbeaten, noise, beaten = Standing
    assert standings(points) == [unbeaten, noise, beaten, noise, unbeaten]
    assert standings([leader, leader._replace(cost=2, cost_interval=None)]) == [unbeaten, beaten]


SCORES = {
    "m/base": {"anatomy": answers(right(60, 100), perturbed=right(40, 100)), "law": answers(right(10, 20))},
    "m/close": {"anatomy": answers(right(58, 100)), "law": answers(right(10, 20))},
    "m/broken": {"anatomy": answers(right(35, 100)), "law": answers(right(5, 20))},
}


def timed_run(folder, factors):
    tables = [
        table_of(grid_samples(0, 0.01, model=lambda *request, factor=factor: factor * truth(*request)), target=name)
        for name, factor in factors.items()
    ]
    return run_of(folder, *tables, device="A100")


def test_a_scored_run_needs_no_schema_mapping_or_timings(cli, tmp_path):
    run = scored_run(tmp_path / "run", SCORES, skipped={"toxicity": "it needs a key"})
    result = cli("tradeoff", run, "--format", "json")
    rows = {(row["group"], row["target"]): row for row in result.json}
    assert len(rows) == 9 and result.json == own_scores(run) and "toxicity was skipped: it needs a key" in result.err
    base, close, broken = (rows["mmlu", target] for target in SCORES)
    assert (base["score"], base["instances"], base["runtime_s"], base["verdict"]) == (0.55, 120, None, None)
    assert (close["base_target"], close["change"], close["verdict"]) == ("m/base", pytest.approx(-0.01), "within noise")
    assert (broken["verdict"], broken["change_instances"]) == ("worse", 120)
    # Unpaired, the two could not be told apart.
    assert broken["score_high"] > base["score_low"] - 0.05 and broken["change_high"] < -0.1
    anatomy = rows["mmlu_anatomy", "m/base"]
    assert anatomy["robustness_low"] < anatomy["robustness"] == 0.4 < anatomy["robustness_high"] < 0.5
    assert base["robustness"] is None and "fairness" not in base
    text = cli("tradeoff", run).out
    assert "within noise" in text and "No runtimes" in text and "robustness" in text
    assert not (run / "model.json").exists()


def test_runtimes_come_from_the_same_folder_or_from_another(cli, tmp_path):
    timed = timed_run(tmp_path / "timed", {"m/base": 2, "m/close": 3, "m/broken": 4, "stranger": 1})
    assert "has no scores" in cli("tradeoff", timed).err and own_scores(timed) == []
    apart = helmeff_ray.tradeoff(scored_run(tmp_path / "run", SCORES), from_runs=timed, group="mmlu").to_pylist()
    together = helmeff_ray.tradeoff(scored_run(timed, SCORES), group="mmlu").to_pylist()
    for table in (apart, together):
        rows = {row["target"]: row for row in table}
        assert [rows[target]["standing"] for target in SCORES] == ["unbeaten", "within noise", "beaten"]
        assert [rows[target]["on_frontier"] for target in SCORES] == [True, True, False]
        assert rows["m/base"]["runtime_s"] == pytest.approx(2 * truth(100, 1), rel=0.02)
    mapped = cli("tradeoff", tmp_path / "run", "--from", timed, "--map", "m/close=stranger")
    assert "stranger: its scores and token counts are those of m/close" in mapped.err


def test_variants_that_ran_other_instances_are_compared_on_those_in_common(cli, tmp_path):
    scores = {"m/a": {"law": answers(right(10, 40))}, "m/b": {"law": answers(right(10, 20))}}
    result = cli("tradeoff", scored_run(tmp_path / "run", scores), "--group", "mmlu", "--format", "json")
    assert [(row["score"], row["change"], row["change_instances"]) for row in result.json][1] == (0.5, 0, 20)
    assert "ran other instances than m/a" in result.err


def test_a_score_of_all_instances_together_takes_its_interval_from_left_out_folds(tmp_path):
    run = scored_run(tmp_path / "run", {"m": {"law": answers(right(10, 20), ece_10_bin=0.5)}})
    assert own_scores(run)[0]["ece_10_bin_low"] is None
    # For a mean, the jackknife gives back the values themselves.
    values = np.array([0.2, 0.4, 0.5, 0.9])
    folds = {str(fold): [stat("ece_10_bin", np.delete(values, fold).mean())] for fold in range(4)}
    (next(run.rglob("stats.json")).parent / LEFT_OUT_FILE).write_text(json.dumps(folds))
    row = own_scores(run)[0]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (row["ece_10_bin_low"], row["ece_10_bin_high"]) == pytest.approx(expected)


def test_bits_per_byte_gets_the_interval_of_a_ratio(tmp_path):
    chance = np.random.default_rng(2)
    sizes = chance.integers(50, 500, 200)
    logprobs = -sizes * chance.normal(0.7, 0.1, 200)

    def bits(logprobs, sizes, axis=-1):
        return -logprobs.sum(axis) / sizes.sum(axis) / math.log(2)

    pairs = enumerate(zip(logprobs.tolist(), sizes.tolist(), strict=True))
    instances = [instance(number, 9, 0, logprob=logprob, num_bytes=size) for number, (logprob, size) in pairs]
    write_run(tmp_path, "ice", "a/b", instances, [stat("bits_per_byte", bits(logprobs, sizes))])
    (row,) = helmeff_ray.tradeoff(tmp_path, metric="bits_per_byte").to_pylist()
    resampled = stats.bootstrap((logprobs, sizes), bits, paired=True, n_resamples=2000, random_state=0)
    assert (row["score_low"], row["score_high"]) == pytest.approx(resampled.confidence_interval, abs=0.003)


def test_train_trials_are_no_new_instances_and_a_score_that_its_instances_do_not_give_has_no_interval(cli, tmp_path):
    values = right(3, 10)
    instances = [instance(n, 9, 1, trial=trial, f1=value) for trial in range(3) for n, value in enumerate(values)]
    write_run(tmp_path, "qa", "a/thrice", instances, [stat("f1", 0.3, count=3)])
    write_run(tmp_path, "qa", "a/other", instances, [stat("f1", 0.6)])
    result = cli("tradeoff", tmp_path, "--metric", "f1", "--format", "json")
    ends = {row["target"]: (row["score_low"], row["score_high"]) for row in result.json}
    assert ends == {"a/thrice": pytest.approx(interval_of(sample(values))), "a/other": (None, None)}
    assert "a/other: f1 has no interval" in result.err


def test_gpt2_is_helms_openai_gpt2(tmp_path):
    write_run(tmp_path / "suite", "qa", "openai/gpt2", *answers(right(1, 9)))
    timed = timed_run(tmp_path / "timed", {"gpt2": 1, "distilgpt2": 1})
    (row,) = helmeff_ray.tradeoff(tmp_path / "suite", from_runs=timed, metric="exact_match").to_pylist()
    assert (row["target"], row["caveat"]) == ("gpt2", None)
