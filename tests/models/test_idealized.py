import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helmeff_ray.models.fits.idealized import fit_idealized
from helmeff_ray.models.fits.samples import Samples, TooLittleData
from tests.support.known import grid_samples, truth

PROMPT, OUTPUT = np.array([(16, 1), (100, 20), (256, 64), (700, 5), (1024, 50)], float).T


def test_known_coefficients_are_recovered():
    surface = fit_idealized(grid_samples(0, noise=0.002))
    assert surface.token_s == pytest.approx(0.0102, rel=0.003) and not surface.context_starts
    assert surface.first_token_s == pytest.approx(truth(np.array(surface.prompt_tokens), 1), rel=0.005)
    assert surface.left_out_error < 0.003


@pytest.mark.parametrize(("noise", "repeats"), [(0.03, 5), (0.1, 2), (0.05, 1)])
def test_95_percent_intervals_cover_about_95_percent(noise, repeats):
    answers = [fit_idealized(grid_samples(seed, noise, repeats)).predict(PROMPT, OUTPUT) for seed in range(80)]
    covered = [(answer.low_s <= truth(PROMPT, OUTPUT)) & (truth(PROMPT, OUTPUT) <= answer.high_s) for answer in answers]
    assert 0.92 <= np.mean(covered) <= 1
    errors = np.abs([answer.runtime_s - truth(PROMPT, OUTPUT) for answer in answers])
    # Without repeats, noise cannot be told from misfit, and the interval has to hold both.
    assert (
        repeats == 1
        or np.mean([answer.margin_s for answer in answers]) < 2.2 * np.quantile(errors, 0.95, axis=0).mean()
    )


def test_decode_grows_with_context_only_where_the_data_shows_it():
    def slowing(prompt, output):
        return truth(prompt, output) + 4e-6 * (output - 1) * (prompt + output / 2)

    surface = fit_idealized(grid_samples(1, 0.01, model=slowing))
    assert surface.predict(PROMPT, OUTPUT).runtime_s == pytest.approx(slowing(PROMPT, OUTPUT), rel=0.015)
    assert sum(bool(fit_idealized(grid_samples(seed)).context_starts) for seed in range(30)) <= 1


def test_a_few_slow_trials_do_not_move_the_fit():
    samples = grid_samples(2, 0.01)
    samples.runtime_s[::16] *= 20
    assert fit_idealized(samples).predict(PROMPT, OUTPUT).runtime_s == pytest.approx(truth(PROMPT, OUTPUT), rel=0.02)


def test_extrapolation_is_flagged_and_less_sure():
    answer = fit_idealized(grid_samples(3)).predict(np.array([1024.0, 8000, 1024, 1]), np.array([64.0, 64, 4000, 8]))
    assert answer.extrapolated.tolist() == [False, True, True, True]
    assert (answer.margin_s / answer.runtime_s)[1:].min() > 2 * (answer.margin_s / answer.runtime_s)[0]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 500), st.floats(1e-4, 100)), min_size=1, max_size=25))
def test_whatever_the_data_an_answer_is_positive_or_refused(rows):
    nothing = np.full(len(rows), np.nan)
    try:
        surface = fit_idealized(Samples(*np.array(rows).T, nothing, nothing))
    except TooLittleData:
        assert len(rows) < 8
        return
    answer = surface.predict(np.array([1.0, 300, 1e6]), np.array([1.0, 30, 1e5]))
    assert (answer.low_s > 0).all() and (answer.low_s <= answer.runtime_s).all() and np.isfinite(answer.high_s).all()
