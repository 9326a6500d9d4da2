"""Intervals hold the truth, and are no wider than that takes. benchmarks/intervals.py scores more of each kind."""

import json
from dataclasses import replace

import numpy as np
import pytest

from helmeff_ray.models.cost.stability import instability_warnings
from helmeff_ray.models.fits.helm_method import HelmModel
from helmeff_ray.models.fits.idealized import fit_idealized
from helmeff_ray.models.fits.surface import Surface, context_term
from tests.support import devices
from tests.support.known import grid_samples, truth


def request(*pairs):
    return np.array(pairs, float).T


def steady_model(batch_sizes, prompts=(128, 512), noise=0.005):
    device = devices.noisy(truth, np.random.default_rng(0), noise)
    return devices.model_of(devices.sweep(device, prompts, (1, 8, 64), batch_sizes, adaptive=False, repeats=3))


@pytest.mark.parametrize("kind", ["wanders fast", "wanders slowly"])
def test_a_speed_that_wanders_is_inside_the_interval(kind):
    assert devices.score_wander(12, devices.WANDERS[kind], adaptive=False).meets_target


def test_a_steady_machine_is_seldom_said_to_drift():
    assert sum(fit_idealized(grid_samples(seed)).drift > 0 for seed in range(40)) <= 2


@pytest.mark.parametrize(("longest", "noise", "shape"), [(2048, 0.03, "line"), (devices.LONG_CONTEXT, 0.01, "window")])
def test_decode_at_a_long_context_is_inside_the_interval(longest, noise, shape):
    assert devices.score_context(15, longest, noise, shape).meets_target


def test_a_slope_too_small_to_fit_still_widens_a_far_step():
    slope = 0.01 / devices.LONG_CONTEXT
    surface = fit_idealized(grid_samples(0, model=lambda p, o: truth(p, o) + slope * context_term(p, o, 0)))
    near, far = surface.token_time(512), surface.token_time(devices.LONG_CONTEXT)
    assert not surface.context_starts and near.margin_s < 0.03 * near.seconds
    assert far.seconds + far.margin_s > 0.0202


def test_lengths_that_rise_together_get_a_narrow_interval():
    answer = fit_idealized(devices.tied_samples(0, 5, 1, noise=0.001)).predict(*request((384, 384)))
    assert answer.runtime_s == pytest.approx(devices.tied_truth(384), rel=0.003)
    assert answer.high_s / answer.low_s < 1.04
    assert devices.score_tied(15, 5, 1).meets_target


def test_answers_say_when_they_are_between_measurements():
    model = steady_model((1, 4))
    asked = request((128, 5), (300, 8), (4000, 8), (300, 500))
    assert model.predict(*asked).interpolated.tolist() == [False, True, False, False]
    assert model.predict(*asked, batch_size=2).interpolated.tolist() == [True, True, False, False]
    assert not model.predict(*asked, batch_size=8).interpolated.any()
    assert not model.predict(*asked, batch_size=2, completions=2).interpolated.any()
    helm = HelmModel(runtime_per_output_token=0.01, runtime_for_prompt_tokens={128: 0.1, 512: 0.2})
    assert helm.predict(*asked).interpolated.tolist() == [False, True, False, True]


def test_a_measured_length_that_is_no_knot_is_not_interpolated():
    surface = fit_idealized(devices.tied_samples(0, 5, 1))
    assert 512 not in surface.prompt_tokens
    assert surface.predict(*request((512, 512), (600, 600))).interpolated.tolist() == [False, True]


def test_a_surface_without_the_newer_doubts_is_not_widened():
    stored = {
        "prompt_tokens": [100, 200],
        "first_token_s": [0.1, 0.3],
        "token_s": 0.01,
        "covariance": np.diag([1e-4, 1e-4, 0]).tolist(),
        "gap_error_s": [0],
        "coverage_factor": 2,
        "outline": [[100, 1, 11], [200, 1, 11]],
        "cells": 4,
        "trials": 4,
    }
    answer = Surface.model_validate_json(json.dumps(stored)).predict(*request((150, 11)))
    assert answer.runtime_s == pytest.approx(0.3) and answer.margin_s == pytest.approx(0.01 * np.sqrt(2))


def warnings_of(samples):
    return list(instability_warnings([fit_idealized(samples)]))


def test_a_steady_run_gets_no_warning():
    assert warnings_of(grid_samples(0, noise=0.01)) == []


def test_noisy_repeats_get_a_warning():
    (warning,) = warnings_of(grid_samples(0, noise=0.1, repeats=20))
    assert "repeats differ by 10%" in warning


def test_drift_gets_a_warning_with_its_size():
    samples = grid_samples(0, noise=0.005, repeats=10)
    slowed = samples.runtime_s * np.where(np.arange(len(samples)) < len(samples) / 2, 1, 1.08)
    (warning,) = warnings_of(replace(samples, runtime_s=slowed))
    assert "speed drifted by 8%" in warning


def test_the_fit_error_is_that_of_the_worst_batch_size():
    def ragged(prompt, output):
        return truth(prompt, output, 8) * np.where((prompt / 256 + output / 8) % 2 == 0, 1.6, 1)

    model = steady_model((1,))
    poor = fit_idealized(grid_samples(0, noise=0.005, model=ragged)).model_copy(update={"batch_size": 8})
    assert model.fit_error < 0.01
    model.surfaces.append(poor)
    (warning,) = instability_warnings(model.surfaces)
    assert model.fit_error == poor.left_out_error and f"by {model.fit_error:.0%}" in warning
