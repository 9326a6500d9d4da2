"""The order of a grid with more steps than a load keeps as CUDA graphs."""

from collections import Counter

import numpy as np
import pytest

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.measure.sampling.policies import recorded_steps
from helmeff_ray.models.fits.idealized import fit_idealized
from helmeff_ray.models.fits.samples import Samples
from helmeff_ray.targets.history import History
from helmeff_ray.targets.load_config import load_config
from tests.support.counted_graphs import drift_reaching_cells, play, runtime_s

FOUR = ["+sweep=helm", "grid.batch_size=[1,2,4,8]"]
EIGHT = ["+sweep=helm", "grid.batch_size=[1,2,4,8,16,32,64,128]"]
LONG = ["+sweep=helm", "grid.prompt_tokens=[16,64,256,512,1024]", "grid.output_tokens=[1,100,700,1000]"]
BEYOND_THE_LIMIT = ["+sweep=helm", "grid.prompt_tokens=[16,64,256]", "grid.output_tokens=[1,64,2100]"]


def repeats(*loads):
    return Counter(trial.cell for load in loads for trial in load.trials if not trial.warmup)


@pytest.mark.parametrize(
    ("words", "distinct", "count"),
    [
        (["+sweep=full"], 896, 10),
        (["+sweep=full", "grid.batch_size=[1,2,4,8]", "sampling.warmups=0"], 2816, 10),
        ([*EIGHT, "sampling.repeats=1"], 5120, 1),
        ([*LONG, "sampling.repeats=3"], 5000, 3),
        (BEYOND_THE_LIMIT, 6300, 10),
    ],
)
@pytest.mark.slow
def test_a_grid_records_at_most_a_quarter_of_its_steps_twice(words, distinct, count):
    played = play(*words)
    assert played.distinct == distinct and played.recorded == played.planned <= 1.25 * distinct
    assert set(repeats(played).values()) == {count}


@pytest.mark.parametrize("trials_before", [500, 2500])
@pytest.mark.slow
def test_a_resume_keeps_the_limit_and_finishes_every_cell(trials_before):
    history = History()
    loads = play(*EIGHT, history=history, most_trials=trials_before), play(*EIGHT, history=history)
    assert all(load.recorded <= 1.25 * load.distinct for load in loads)
    assert list(repeats(*loads).values()) == [10] * 560


def test_with_two_blocks_every_cell_is_centred_on_the_middle_of_the_run():
    played = play(*FOUR)
    assert (played.recorded, played.distinct) == (3072, 2560)
    # Shuffled rounds of a small grid reach 6%. One block after the other would reach 25%.
    assert max(map(abs, drift_reaching_cells(played.trials).values())) < 0.08


@pytest.fixture(scope="module")
def three_blocks():
    return play(*EIGHT).trials


def test_a_steady_drift_is_no_slope_along_any_axis(three_blocks):
    moved = drift_reaching_cells(three_blocks)
    for axis in ("prompt_tokens", "output_tokens", "batch_size"):
        sizes = np.log([getattr(cell, axis) for cell in moved])
        across_the_axis = np.polyfit(sizes, list(moved.values()), 1)[0] * np.ptp(sizes)
        assert abs(across_the_axis) < 0.1


@pytest.mark.parametrize("slowdown", [lambda moment: 0.1 * moment, lambda moment: 0.1 * (moment > 0.5)])
def test_the_fit_of_every_batch_size_sees_a_drift_and_its_intervals_cover_it(three_blocks, slowdown):
    trials = [trial for trial in three_blocks if not trial.warmup]
    prompt, output, batch = np.array([trial.cell[:3] for trial in trials], float).T
    true_s = np.array([runtime_s(trial.cell) for trial in trials])
    speed = 1 + slowdown(np.cumsum(true_s) / true_s.sum())
    seen_s = true_s * speed / speed.mean() * np.random.default_rng(0).normal(1, 0.003, len(trials))
    samples = Samples(prompt, output, seen_s, *np.full((2, len(trials)), np.nan))
    for size in np.unique(batch):
        own = batch == size
        surface = fit_idealized(samples.where(own))
        predicted = surface.predict(prompt[own], output[own])
        assert surface.drift > 0.05
        assert np.mean(np.abs(predicted.runtime_s - true_s[own]) <= predicted.margin_s) > 0.95


@pytest.mark.parametrize("words", [["+sweep=full"], FOUR, LONG])
@pytest.mark.slow
def test_adaptive_sampling_keeps_the_limit_and_about_its_plan(words):
    played = play(*words, "sampling=adaptive")
    assert played.recorded <= 1.25 * played.distinct and played.planned == pytest.approx(played.recorded, rel=0.1)


def test_adaptive_sampling_repeats_a_lone_prompt_length_often_enough_for_a_fit():
    extra = "grid.extra=[{prompt_tokens: 16, output_tokens: [1, 8], completions: 2}]"
    played = play("+sweep=helm", "grid.prompt_tokens=[16,128]", "grid.output_tokens=[1,8]", extra, "sampling=adaptive")
    timed = [trial.cell for trial in played.trials if trial.cell.completions == 2 and not trial.warmup]
    rows = np.array([(*cell[:2], runtime_s(cell), np.nan, np.nan) for cell in timed])
    assert fit_idealized(Samples(*rows.T)).token_s == pytest.approx(0.0044, rel=0.001)


@pytest.mark.parametrize("words", [["model=llama3_1_8b"], ["model=paper_gptj_6b", "engine.cuda_graphs=false"]])
def test_vllm_and_eager_loops_record_no_steps_of_ours(words):
    config = load_config([*FOUR, *(word.replace("engine.", "model.paper_gptj_6b.engine.") for word in words)])
    assert [recorded_steps(target, config) for target in targets_of(config)] == [0]
