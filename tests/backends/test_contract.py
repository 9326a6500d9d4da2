"""What every backend must do. The gpu form needs neither Ray nor a download."""

import time
from unittest import mock

import pytest
import torch

from helmeff_ray.backends.worker import Worker
from helmeff_ray.targets.cells import Cell, Trial
from tests.support.engines import GPT, LLAMA, T5, Ranks, make_target

MODELS = {
    "transformers-gpt": ("transformers", GPT, []),
    "transformers-llama": ("transformers", LLAMA, []),
    "transformers-t5": ("transformers", T5, []),
    "megatron-gpt": ("megatron", GPT, [pytest.mark.megatron]),
    "megatron-llama": ("megatron", LLAMA, [pytest.mark.megatron]),
    "vllm-llama": ("vllm", LLAMA, [pytest.mark.vllm]),
}
CASES = [
    pytest.param((backend, shape, device), id=f"{name}-{device[:4]}", marks=[*marks, *on_device])
    for name, (backend, shape, marks) in MODELS.items()
    for device, on_device in (("cpu", []), ("cuda:0", [pytest.mark.gpu]))
]


@pytest.fixture(scope="module", params=CASES)
def engine(request):
    backend, architecture, device = request.param
    with Ranks(make_target(backend=backend, architecture=architecture), device) as ranks:
        ranks.backend, ranks.on_gpu = backend, device != "cpu"
        yield ranks


@pytest.mark.parametrize("cell", [Cell(1, 1), Cell(1, 5), Cell(33, 1), Cell(64, 32), Cell(9, 4, 2, 3)], ids=str)
def test_lengths_are_exact_and_every_token_is_timed(engine, cell):
    (row,) = engine.call(Worker.measure, [Trial(cell, 0, 1)]).rows
    assert row.status == "ok", row
    assert (row.prompt_tokens, row.output_tokens) == cell[:2]
    times = row.token_times_s
    assert len(times) == cell.output_tokens
    assert times == sorted(times)
    assert 0 < row.first_token_s == times[0]
    assert times[-1] <= row.runtime_s * 1.001
    assert (row.throttling is not None) == (row.peak_memory_bytes is not None) == engine.on_gpu


def test_a_request_leaves_nothing_behind_for_the_next(engine):
    first = engine.generate([[5, 6, 7, 8]], 8).tokens
    engine.generate([list(range(100, 140))], 8)
    assert engine.generate([[5, 6, 7, 8]], 8).tokens == first


def test_completions_are_separate_samples_of_the_real_vocabulary(engine):
    tokens = engine.generate([[5, 6, 7], [8, 9, 10]], 24, completions=3).tokens
    assert len({tuple(sequence) for sequence in tokens}) > 2
    assert len(tokens) == 6
    assert all(0 <= token < 500 for sequence in tokens for token in sequence)


def _bracketed(worker):
    began = time.perf_counter()
    generation = worker.backend.generate([[5] * 16], 16, 1)
    return generation.runtime_s, time.perf_counter() - began


def test_the_runtime_lies_inside_the_call(engine):
    runtime, call = engine.call(_bracketed)
    assert 0 < runtime <= call


def _with_slow_passes(worker, prefill_s, decode_s):
    """Every backend's model looks its tokens up in a table once a pass, and the first pass is the prefill."""
    delays, embedding = [prefill_s, decode_s, decode_s], torch.nn.functional.embedding

    def slow_embedding(tokens, table, *more, **options):
        if len(table) >= 500 and delays:
            time.sleep(delays.pop(0))
        return embedding(tokens, table, *more, **options)

    with mock.patch.object(torch.nn.functional, "embedding", slow_embedding):
        return worker.backend.generate([[5] * 16], 3, 1), delays


def test_the_clock_covers_prefill_and_every_decode_step(engine):
    if engine.on_gpu:
        pytest.skip("a replay runs no Python to slow down")
    generation, unused = engine.call(_with_slow_passes, 0.1, 0.02)
    assert not unused and generation.token_times_s[0] >= 0.1 and generation.runtime_s >= 0.14


def test_it_says_what_ran(engine):
    loaded = engine.call(Worker.loaded)
    assert loaded.engine.dtype == ("bfloat16" if engine.on_gpu else "float32")
    assert "torch" in loaded.engine.versions
    assert any(name.startswith(engine.backend) for name in loaded.engine.versions)
    assert (loaded.machine.driver is not None) == engine.on_gpu
    assert (loaded.engine.caveat is not None) == (engine.backend == "vllm" and not engine.on_gpu)
    assert loaded.engine.settings["cuda_graphs"] == engine.on_gpu
    if engine.backend == "vllm":
        assert loaded.engine.settings["prefix_caching"] is False
