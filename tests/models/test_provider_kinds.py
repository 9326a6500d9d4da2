"""The denoised fit and the endpoint sampler, on servers whose streams are not one event per token, on time."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from helmeff_ray.models.cost.fit import columns_to_fit
from helmeff_ray.models.fits.answerers import same_model
from helmeff_ray.models.fits.columns import lists_at
from helmeff_ray.store.manifest import Manifest, TargetRecord
from helmeff_ray.store.run import Run
from tests.support.virtual_provider import VirtualProvider, as_imported, busy, curved, fitted, on_grid, sampled, score

SPECULATIVE = {"acceptance": 0.7, "joined": True}


def said(model, words):
    return any(words in warning for warning in model.warnings)


def runtime_s(model, prompt, output):
    return model.predict(np.array([prompt], float), np.array([output], float)).runtime_s[0]


def long_replies(provider, repeats=20):
    return on_grid(provider, repeats, prompts=(1, 1536), outputs=(64,))


@pytest.mark.parametrize(
    "habit",
    [
        {"late_s": 0.03},
        {"late_s": 0.03, "joined": True},
        {"flush_tokens": 20},
        {"flush_tokens": 20, "joined": True},
        {"flush_s": 0.07},
        {"silent_tokens": 1},
        {"silent_tokens": 3},
    ],
    ids=str,
)
def test_how_tokens_are_delivered_does_not_move_the_floor(habit):
    provider = VirtualProvider(**habit)
    model = fitted(long_replies(provider))
    assert model.surfaces[0].token_s == pytest.approx(0.02, rel=0.005)
    assert score(model, provider.runtime_s).error < 0.01 and not model.warnings


@pytest.mark.parametrize("habit", [{"late_s": 0.01}, {"flush_tokens": 20}, {"silent_tokens": 1}], ids=str)
def test_nor_does_it_without_chunk_times(habit):
    provider = VirtualProvider(**habit)
    result = score(fitted(as_imported(on_grid(provider))), provider.runtime_s)
    assert result.error < 0.01 and result.covered > 0.9


def test_lateness_that_nothing_shows_is_inside_the_interval():
    token_s, margin_s = fitted(as_imported(long_replies(VirtualProvider(noise=busy, late_s=0.05)))).token_time(1)
    assert abs(token_s - 0.02) < margin_s


def test_a_token_without_text_is_found_without_one_token_replies():
    provider = VirtualProvider(silent_tokens=1)
    model = fitted(as_imported(on_grid(provider, 2, prompts=(1, 700, 1536), outputs=(8, 32, 128))))
    assert score(model, provider.runtime_s).error < 0.01


@pytest.mark.parametrize("joined", [True, False])
def test_speculation_is_the_floor_of_a_step_times_the_mean_steps_per_token(joined):
    model = fitted(long_replies(VirtualProvider(noise=busy, acceptance=0.7, joined=joined), 50))
    assert model.surfaces[0].token_s == pytest.approx(0.02, rel=0.03) and said(model, "mean steps per token")


def test_two_token_replies_show_speculation_without_chunk_times():
    model = fitted(as_imported(on_grid(VirtualProvider(**SPECULATIVE))))
    token_s, margin_s = model.token_time(1)
    assert abs(token_s - 0.02) < margin_s < 0.003 and said(model, "speculative")


def test_luck_that_cannot_be_taken_out_is_bracketed():
    model = fitted(as_imported(on_grid(VirtualProvider(**SPECULATIVE), 20, prompts=(1, 1536), outputs=(8, 64))))
    token_s, margin_s = model.token_time(1)
    assert abs(token_s - 0.02) < margin_s and said(model, "only bracketed")


def test_a_curved_first_token_is_right_at_measured_lengths_from_40_requests():
    model = fitted(sampled(VirtualProvider(first_token_s=curved), most_requests=40))
    for prompt in (1, 512, 1536):
        assert runtime_s(model, prompt, 1) == pytest.approx(curved(prompt), abs=0.0015)


def test_one_lucky_request_sets_the_level_at_every_length():
    waits = iter([0.0, *np.random.default_rng(0).uniform(0.02, 0.09, 99)])
    provider = VirtualProvider(noise=lambda chance: (next(waits), 1.0))
    assert score(fitted(long_replies(provider, 50)), provider.runtime_s).error < 0.01


def test_a_lucky_request_that_is_set_aside_stays_inside_the_interval():
    waits = iter([0.0, *np.random.default_rng(0).uniform(0.05, 0.06, 39)])
    provider = VirtualProvider(noise=lambda chance: (next(waits), 1.0))
    model = fitted(long_replies(provider))
    assert said(model, "1 impossibly fast") and score(model, provider.runtime_s).covered > 0.9


def test_two_modes_are_named_and_the_faster_is_the_floor():
    provider = VirtualProvider(replica=lambda number, chance: chance.choice([1.0, 1.6]))
    model = fitted(as_imported(long_replies(provider)))
    assert said(model, "two modes") and said(model, "1.60×") and score(model, provider.runtime_s).error < 0.01


def test_a_change_in_mid_run_is_named_and_no_floor_mixes_the_two_models():
    before = VirtualProvider(first_token_s=lambda prompt: 0.1, token_s=0.03)
    model = fitted(pa.concat_tables([long_replies(before, 15), long_replies(VirtualProvider())]))
    assert said(model, "changed after about 30 of 70 requests") and not said(model, "two modes")
    assert runtime_s(model, 1, 64) == pytest.approx(0.2 + 63 * 0.02, rel=0.005)


def test_a_server_that_is_only_busy_gets_no_warning():
    assert fitted(long_replies(VirtualProvider(noise=busy), 50)).warnings == []


def rerouted():
    """A faster model takes every fourth request."""
    return VirtualProvider(
        replica=lambda number, chance: 1.0 if number % 4 else 0.8,
        name=lambda number: "m-2025-01-31 via A" if number % 4 else "m-mini via B",
    )


@pytest.mark.parametrize("method", ["default", "helm"])
def test_replies_of_different_models_are_never_pooled(method):
    model = fitted(on_grid(rerouted(), 10, prompts=(1, 1536), outputs=(1, 64)), method)
    assert runtime_s(model, 1, 64) == pytest.approx(0.2 + 63 * 0.02, rel=0.01)
    assert said(model, "of m-2025-01-31 via A (30 of 40 replies), and leave out m-mini via B (10)")
    assert not said(model, "another model")


def test_the_sampler_counts_only_the_replies_that_will_be_fitted():
    timed = sampled(rerouted()).filter(~pc.field("warmup"))
    assert Counter(timed["answered_by"].to_pylist()) == {"m-2025-01-31 via A": 36, "m-mini via B": 12}


def test_another_model_is_named_and_rows_from_before_names_were_kept_still_count():
    provider = VirtualProvider(name=lambda number: "successor" if number > 9 else None)
    model = fitted(long_replies(provider, 10))
    assert model.warnings == ["it was answered by successor, which is another model than m"]
    assert model.surfaces[0].trials == 20


@pytest.mark.parametrize(
    ("asked", "answered_by", "same"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("claude-haiku-4-5", "claude-haiku-4-5-20251001", True),
        ("claude-3-5-haiku-latest", "claude-3-5-haiku-20241022", True),
        ("gemini-2.0-flash", "models/gemini-2.0-flash-001", True),
        ("meta-llama/Llama-3.1-8B", "llama-3.1-8b via Together", True),
        ("mistral-7b", "/models/Mistral-7B-v0.3.gguf", True),
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("gpt-4", "gpt-4.1", False),
        ("claude-sonnet-4", "claude-sonnet-4-5-20250929", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
    ],
)
def test_a_release_of_a_model_is_that_model(asked, answered_by, same):
    assert same_model(asked, answered_by) is same


def test_a_large_run_is_thinned_and_keeps_its_chunk_times(monkeypatch):
    monkeypatch.setattr("helmeff_ray.models.fits.denoised._MOST_REQUESTS", 50)
    trials = long_replies(VirtualProvider(silent_tokens=1))
    (surface,) = fitted(pa.concat_tables([trials] * 5)).surfaces
    assert surface.trials == 200 and surface.first_token_s[0] == pytest.approx(0.2, rel=0.005)


def test_lists_are_read_across_the_pieces_of_a_column():
    column = pa.chunked_array([[[1.0], None], [], [[2.0, 3.0]]], pa.list_(pa.float64()))
    first, missing, last = lists_at(column, np.arange(3))
    assert (first.tolist(), missing, last.tolist()) == ([1.0], None, [2.0, 3.0])


@pytest.mark.parametrize(("kind", "read"), [("denoised", True), ("idealized", False)])
def test_only_a_denoised_fit_reads_chunk_times(kind, read, tmp_path):
    manifest = Manifest.model_construct(targets={"t": TargetRecord.model_construct(settings={"kind": kind})})
    assert ("chunk_times_s" in columns_to_fit(Run(tmp_path, manifest), "default")) is read


@pytest.mark.parametrize("seed", range(3))
def test_a_steady_queue_that_the_faster_mode_always_met_is_not_its_prefill(seed):
    def queue_and_slow_down(chance):
        if chance.random() < 0.15:
            return 2.01, 1.0
        return (0.0 if chance.random() < 0.2 else 2.0), 1.4

    provider = VirtualProvider(seed, queue_and_slow_down)
    model = fitted(long_replies(provider, repeats=40))
    assert runtime_s(model, 1, 1) == pytest.approx(0.2, rel=0.05)
