import numpy as np
import pytest

from helmeff_ray.models.fits.denoised import find_floor
from helmeff_ray.models.fits.samples import Samples, TooLittleData

PROMPT, OUTPUT = np.array([(prompt, output) for prompt in (1, 512, 1536) for output in (1, 16, 64)], float).T


def first_token(prompt):
    return 0.2 + 2e-4 * prompt


def requests(seed, count=96, streamed=True, prefill=first_token, queue_s=0.1, first_chunk=1):
    chance = np.random.default_rng(seed)
    prompt = np.resize([1.0, 1536, 512, 1, 1536, 1024], count)
    output = np.resize([64.0] if streamed else [1.0, 64, 64, 64, 1], count)
    rate = 0.02 * (1 + chance.exponential(0.15, count))
    first = prefill(prompt) + chance.exponential(queue_s, count)
    hidden = 1 if streamed else np.nan
    chunk = np.full(count, float(first_chunk))
    return Samples(prompt, output, first + (output - 1) * rate, (first + (chunk - 1) * rate) * hidden, chunk * hidden)


def error(samples, prefill=first_token):
    answer = find_floor(samples, check=False).surface.predict(PROMPT, OUTPUT)
    return np.abs(answer.runtime_s / (prefill(PROMPT) + 0.02 * (OUTPUT - 1)) - 1).mean()


@pytest.mark.parametrize(("streamed", "limit"), [(True, 0.01), (False, 0.03)])
def test_the_floor_is_found_and_its_interval_covers_it(streamed, limit):
    truth, errors, covered = first_token(PROMPT) + 0.02 * (OUTPUT - 1), [], []
    for seed in range(25):
        answer = find_floor(requests(seed, streamed=streamed), check=False).surface.predict(PROMPT, OUTPUT)
        errors.append(np.abs(answer.runtime_s / truth - 1).mean())
        covered.append((answer.low_s <= truth) & (truth <= answer.high_s))
    assert np.median(errors) < limit and np.mean(covered) > 0.9


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("row", [0, 1, 2])
def test_one_impossibly_fast_request_does_not_set_the_floor(streamed, row):
    samples = requests(1, streamed=streamed)
    samples.runtime_s[row] *= 0.45
    samples.first_token_s[row] *= 0.45
    assert error(samples) < error(requests(1, streamed=streamed)) + 0.01 and find_floor(samples).surface.too_fast >= 1


def test_a_first_chunk_of_several_tokens_is_allowed_for():
    assert error(requests(2, first_chunk=12)) < 0.04


def test_streams_that_a_proxy_held_back_are_fitted_on_their_totals():
    samples = requests(3, streamed=False)
    samples.first_token_s[:], samples.first_chunk_tokens[:] = samples.runtime_s - 1e-3, 1
    assert error(samples) < 0.06 and not find_floor(samples).surface.streamed


def test_a_bend_in_prefill_is_followed_where_the_data_shows_it():
    def curved(prompt):
        return 0.05 + 3e-7 * prompt**2

    assert error(requests(4, prefill=curved, queue_s=0.005), curved) < 0.02
    assert len(find_floor(requests(4)).surface.prompt_tokens) == 2


def test_a_few_requests_give_no_number():
    with pytest.raises(TooLittleData):
        find_floor(requests(0, count=4))


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_the_interval_ends_at_or_below_each_cells_median(seed, streamed):
    """A short request's queue is several times its floor here, which once made margins of a second."""
    chance = np.random.default_rng(seed)
    prompt, output = np.tile(PROMPT, 9), np.tile(OUTPUT, 9)
    first = 0.02 + 5e-5 * prompt + chance.exponential(0.02, len(prompt))
    runtime, hidden = first + 0.01 * (output - 1), 1 if streamed else np.nan
    samples = Samples(prompt, output, runtime, first * hidden, np.ones(len(first)) * hidden)
    answer = find_floor(samples, check=False).surface.predict(PROMPT, OUTPUT)
    assert (answer.high_s <= np.median(runtime.reshape(9, -1), axis=0) + 1e-12).all()
    assert (answer.margin_s < 0.1).all()
