"""Adaptive sampling finds the steps that a grid of round numbers hides."""

import numpy as np
import pytest

from helmeff_ray.measure.sampling import probes
from helmeff_ray.targets.history import History
from tests.support import devices
from tests.support.known import truth

PROMPTS, OUTPUTS = devices.GRIDS["doubling"]


def padded_prompts(prompt, output, batch_size=1):
    return truth(devices.to_power_of_two(prompt), output, batch_size)


def padded_batches(prompt, output, batch_size):
    return truth(prompt, output, devices.to_power_of_two(batch_size))


def device(model):
    return devices.noisy(model, np.random.default_rng(0), 0.003)


@pytest.mark.parametrize("outputs", [OUTPUTS, [4, 16, 64]])
def test_padded_prefill_is_answered_right_between_grid_lengths(outputs):
    model = devices.model_of(devices.sweep(device(padded_prompts), PROMPTS, outputs, repeats=50))
    asked = np.array([1100.0, 600, 300, 1024]), np.full(4, float(outputs[0]))
    answer = model.predict(*asked)
    assert answer.runtime_s == pytest.approx(padded_prompts(*asked), rel=0.015)
    assert (answer.margin_s < 0.03 * answer.runtime_s).all()


@pytest.mark.parametrize("padding", ["to powers of two", "to 256s"])
def test_steps_that_there_was_no_time_to_find_are_inside_the_interval(padding):
    assert devices.score_prefill(3, devices.PROMPT_PADDINGS[padding], True, "doubling").meets_target


@pytest.mark.parametrize("padding", devices.BATCH_PADDINGS)
def test_batches_between_the_grids_are_inside_the_interval(padding):
    assert devices.score_batches(1, devices.BATCH_PADDINGS[padding], [1, 8, 32, 128]).meets_target


def test_with_time_to_spare_it_finds_each_step_in_batch_size():
    model = devices.model_of(devices.sweep(device(padded_batches), [512, 2048], [1, 16], [8, 32], repeats=500))
    asked = np.array([2048.0]), np.array([16.0])
    for size in (12, 16, 20):
        assert model.predict(*asked, size).runtime_s == pytest.approx(padded_batches(*asked, size), rel=0.015)


def test_probes_stay_inside_the_grid_and_a_finished_run_stays_finished():
    history, grid = History(), (PROMPTS, OUTPUTS, [1, 8, 32])
    trials = devices.sweep(device(padded_prompts), *grid, repeats=50, history=history)
    assert {cell.batch_size for cell, _ in trials} == {1, 8, 9, 32}
    assert all(128 <= cell.prompt_tokens <= 2048 and cell.output_tokens in OUTPUTS for cell, _ in trials)
    assert devices.sweep(device(padded_prompts), *grid, repeats=50, history=history) == []


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([1], []), ([1, 2, 4], []), ([1, 8], [4, 5]), ([1, 8, 32, 128], [33]), ([1, 10, 50], [32, 33]), ([8, 9], [])],
)
def test_batch_sizes_are_probed_just_past_a_round_one(sizes, expected):
    assert probes.first_batch_sizes(sizes) == expected
