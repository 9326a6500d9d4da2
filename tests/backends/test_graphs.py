"""Recording and replay: on a stand-in for the graph API, on the meta device, and on a GPU where there is one."""

import gc
import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from helmeff_ray.backends.graphs import cache, device
from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.transformers.backend import TransformersBackend
from helmeff_ray.backends.transformers.recordable import unpadded_mask
from helmeff_ray.backends.worker import Worker
from helmeff_ray.config.schema import Prompts
from helmeff_ray.targets.assets.texts import load_text
from helmeff_ray.targets.catalog import catalog
from helmeff_ray.targets.cells import Cell, Trial
from tests.support import graphs
from tests.support.engines import GPT, LLAMA, T5, Ranks, make_target

# Large enough for the tokens to depend on the whole prompt.
LIVELY = {"initializer_range": 0.3}
PROMPTS = [list(range(20, 40)), list(range(90, 70, -1))]
FAMILIES = {
    "gpt2": GPT | LIVELY,
    "llama": LLAMA | LIVELY,
    "window": LLAMA | LIVELY | {"model_type": "mistral", "sliding_window": 24},
    "alibi": {"model_type": "bloom", "n_layer": 2, "hidden_size": 96, "n_head": 6, "vocab_size": 500} | LIVELY,
    "opt": {"model_type": "opt", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "ffn_dim": 256}
    | {"vocab_size": 500, "max_position_embeddings": 128, "init_std": 0.3},
    "encoder": T5 | {"initializer_factor": 3.0},
}


@pytest.fixture(autouse=True)
def torch_as_it_was(monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(device, "torch", torch)
    gc.freeze()  # As in a worker, where the collection before each recording has few objects to walk.
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)


def replayed(architecture=FAMILIES["gpt2"]):
    return graphs.ReplayedTransformers(make_target(architecture=architecture, dtype="float32"), Seat())


def worker_on_stand_in():
    return Worker(make_target(architecture=GPT, backend=graphs.TRANSFORMERS), Seat(), load_text(Prompts()), [])


@torch.inference_mode()
def eager_tokens(backend, prompts, count):
    prompt = torch.tensor(prompts, device=backend._device)
    return torch.cat([step.tokens for step in backend.steps(prompt, count, False)], dim=1).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_gives_the_eager_loops_tokens_on_new_prompts(family):
    backend = replayed(FAMILIES[family])
    backend.prove_replay()
    answers = [backend.generate(prompts, 12, 1).tokens for prompts in (PROMPTS, PROMPTS[::-1])]
    assert answers == [eager_tokens(backend, prompts, 12) for prompts in (PROMPTS, PROMPTS[::-1])]
    assert answers[0] != answers[1]


def test_the_proof_notices_a_mask_that_was_dropped(monkeypatch):
    backend = replayed(FAMILIES["window"])
    monkeypatch.setattr("helmeff_ray.backends.transformers.recordable.unpadded_mask", lambda **_: None)
    with pytest.raises(Exception, match="differs from the eager loop"):
        backend.prove_replay()


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"q_length": 8, "kv_length": 8}, False),
        ({"q_length": 1, "kv_length": 9, "q_offset": 8}, False),
        ({"q_length": 8, "kv_length": 8, "local_size": 16}, False),
        ({"q_length": 8, "kv_length": 8, "local_size": 4}, True),
        ({"q_length": 4, "kv_length": 8, "q_offset": 4}, True),
        ({"q_length": 8, "kv_length": 8, "allow_is_causal_skip": False}, True),
        ({"q_length": 8, "kv_length": 8, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": True}, False),
    ],
)
def test_a_recording_has_a_mask_exactly_where_the_eager_loop_does(options, needed, monkeypatch):
    options |= {"batch_size": 1, "attention_mask": torch.ones(1, options["kv_length"], dtype=torch.bool)}
    assert (transformers.masking_utils.sdpa_mask(**options) is not None) == needed
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert (unpadded_mask(**options) is not None) == needed


def test_steps_are_recorded_when_a_cell_needs_them_and_then_reused():
    backend, recorded = replayed(), []
    for prompts, count in [(PROMPTS, 1), (PROMPTS, 6), (PROMPTS, 3), (PROMPTS[:1], 2), (PROMPTS, 6)]:
        before = backend.stand_in.recordings
        generation = backend.generate(prompts, count, 1)
        recorded.append(backend.stand_in.recordings - before)
        assert generation.tokens == eager_tokens(backend, prompts, count)
    assert recorded == [1, 6, 0, 2, 0]
    assert backend.stand_in.graphs == 6 + 2
    backend.close()
    assert backend.stand_in.graphs == 0


def test_a_shorter_output_has_the_peak_memory_of_its_own_steps():
    backend = replayed()
    longer, shorter = (backend.generate([[7]], count, 1).peak_memory_bytes for count in (8, 6))
    key_bytes = 4 * GPT["n_embd"]
    assert (longer, shorter) == (8 * key_bytes, 6 * key_bytes)


def test_a_chain_is_replayed_after_another_was_replaced():
    backend = replayed()
    for prompts, count in [(PROMPTS, 3), (PROMPTS[:1], 1), (PROMPTS[:1], 2), (PROMPTS[::-1], 3)]:
        assert backend.generate(prompts, count, 1).tokens == eager_tokens(backend, prompts, count)
    assert backend.stand_in.recordings == 3 + 1 + 2


def test_completions_are_drawn_anew_in_each_replay():
    backend = replayed(GPT)
    first, second = (backend.generate(PROMPTS[:1], 6, 3).tokens for _ in range(2))
    assert first != second and len({tuple(tokens) for tokens in first}) == 3
    assert backend.stand_in.recordings == 6


def test_the_least_recently_used_chain_goes_first_and_a_long_one_stays_alone(monkeypatch):
    monkeypatch.setattr(cache, "MOST_STEPS", 8)
    backend = replayed()

    def held():
        return [length for length in (3, 4, 5, 6) if not backend.must_record(Cell(length, 4))]

    for length in (3, 4, 3, 5):
        backend.generate([[7] * length], 4, 1)
    assert held() == [3, 5] and backend.stand_in.graphs == 8
    assert backend.generate([[7] * 6], 20, 1).tokens == eager_tokens(backend, [[7] * 6], 20)
    assert held() == [6]


def statuses_and_graphs(worker, cells):
    """After each cell, its status and how many graphs are alive."""
    found = []
    for serial, cell in enumerate(cells):
        (row,) = worker.measure([Trial(cell, 0, serial)]).rows
        gc.collect()
        found.append((row.status, worker.backend.stand_in.graphs))
    return found


def test_chains_go_when_memory_is_short_and_only_a_cell_too_large_alone_fails():
    worker = worker_on_stand_in()
    worker.backend.stand_in.capacity = 10.5 * graphs.GRAPH_BYTES
    cells = [Cell(3, 4), Cell(4, 4), Cell(5, 2), Cell(6, 9), Cell(7, 11), Cell(3, 4)]
    expected = [("ok", 4), ("ok", 8), ("ok", 6), ("ok", 9), ("out_of_memory", 0), ("ok", 4)]
    assert statuses_and_graphs(worker, cells) == expected
    worker.close()


# A prompt token's largest result in GPT, which is what it takes of the stand-in's pool.
TOKEN_BYTES = 4 * 4 * GPT["n_embd"]


def test_a_pool_with_most_of_the_memory_keeps_its_chains(monkeypatch):
    monkeypatch.setattr(graphs, "GRAPH_BYTES", 1)
    worker = worker_on_stand_in()
    worker.backend.stand_in.capacity = 100 * TOKEN_BYTES
    assert statuses_and_graphs(worker, [Cell(70, 1), Cell(10, 1), Cell(20, 1)]) == [("ok", 1), ("ok", 2), ("ok", 3)]
    # This warm-up needs the pool's memory. The other shapes have had theirs, so they come back beside it.
    cells = [Cell(60, 1), Cell(70, 1), Cell(10, 1), Cell(60, 1)]
    assert statuses_and_graphs(worker, cells) == [("ok", 1), ("ok", 2), ("ok", 3), ("ok", 3)]
    worker.close()


def test_only_the_devices_work_is_in_device_s_and_recording_is_in_no_timing(monkeypatch):
    now = [0.0]
    for clock in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, clock, lambda: now[0])

    def wait(seconds):
        now[0] += seconds

    def slow_capture_end(graph, capture_end=graphs.Graph.capture_end):
        wait(100)
        graph.nodes.insert(1, lambda: wait(1))
        capture_end(graph)

    worker = worker_on_stand_in()
    worker.backend.stand_in.launch_s = 3
    monkeypatch.setattr(graphs, "time", SimpleNamespace(sleep=wait, perf_counter=time.perf_counter))
    monkeypatch.setattr(graphs.Graph, "capture_end", slow_capture_end)
    rows = worker.measure([Trial(Cell(8, 3), None, 1), Trial(Cell(8, 5), 0, 2), Trial(Cell(8, 2), 0, 3)]).rows
    assert [(row.runtime_s, row.device_s) for row in rows] == [(12, 3), (20, 5), (8, 2)]
    assert rows[1].token_times_s == [4, 8, 12, 16, 20]
    assert worker.close().seconds == 40


@pytest.mark.parametrize(("given", "expected"), [({}, "0"), ({"NCCL_GRAPH_REGISTER": "1"}, "1")])
def test_nccl_registers_no_graph_buffers_unless_the_user_asks(monkeypatch, given, expected):
    others = {name: value for name, value in os.environ.items() if name != "NCCL_GRAPH_REGISTER"}
    monkeypatch.setattr(os, "environ", others | given)
    worker_on_stand_in().close()
    assert os.environ.get("NCCL_GRAPH_REGISTER") == expected


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("reads", "not permitted when stream is capturing"),
        ("stale", "differs from the eager"),
        ("workspace", "illegal memory access"),
    ],
)
def test_a_loop_that_cannot_be_replayed_says_why(monkeypatch, fault, reason):
    monkeypatch.setenv("GRAPH_FAULT", fault)
    worker = worker_on_stand_in()
    assert reason in worker.replay_problem()
    worker.close()


def test_the_switch_keeps_the_eager_loop():
    target = make_target(architecture=GPT, dtype="float32", engine={"cuda_graphs": False})
    backend = graphs.ReplayedTransformers(target, Seat())
    assert backend.describe().settings["cuda_graphs"] is False
    assert backend.generate(PROMPTS, 2, 1).device_s is None


def _replayed_and_eager(worker, prompts, count):
    return worker.backend.generate(prompts, count, 1).tokens, eager_tokens(worker.backend, prompts, count)


def _evictions_when_only_rank_0_is_short_of_memory(worker):
    backend = worker.backend
    if torch.distributed.get_rank() == 0:
        backend.stand_in.capacity = (backend.stand_in.graphs + 100) * graphs.GRAPH_BYTES
    backend.generate([[5] * 9], 2, 1)
    return backend.stand_in.graphs


def _cells_that_fit_rank_0_only_one_at_a_time(worker):
    graphs.GRAPH_BYTES = 1
    cuda = worker.backend.stand_in
    worker.backend._chains = None
    worker.backend.generate([[5] * 60], 1, 1)
    if torch.distributed.get_rank() == 0:
        cuda.capacity = 1.5 * cuda.memory_reserved()
    worker.backend._chains = None
    return statuses_and_graphs(worker, [Cell(60, 1), Cell(4, 1), Cell(50, 1)])


@pytest.mark.megatron
@pytest.mark.parametrize(("architecture", "tp", "pp"), [(GPT, 2, 1), (LLAMA, 1, 2)], ids=["tp2", "pp2"])
def test_two_ranks_record_replay_and_evict_together(architecture, tp, pp):
    target = make_target(backend="megatron", architecture=architecture, tp=tp, pp=pp)
    with Ranks(replace(target, backend=graphs.MEGATRON)) as engine:
        assert engine.call(Worker.replay_problem) is None
        for prompts, count in [(PROMPTS, 3), (PROMPTS[::-1], 8), (PROMPTS[:1], 2), (PROMPTS, 5)]:
            tokens, expected = engine.call(_replayed_and_eager, prompts, count)
            assert tokens == expected
        assert len(engine.generate(PROMPTS, 3, completions=2).tokens) == 4
        assert engine.call(_evictions_when_only_rank_0_is_short_of_memory) == 2
        assert engine.call(_cells_that_fit_rank_0_only_one_at_a_time) == [("ok", 1), ("ok", 2), ("ok", 1)]


class _NoCopiesFromTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten._to_copy.default and args[0].numel():
            assert args[0].device == result.device, "a graph cannot hold a copy from the host"
        return result


CATALOG = {entry["architecture"]["model_type"]: entry["architecture"] for entry in catalog().values()}
SHALLOW = {"n_layer": 2, "num_hidden_layers": 2}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [*CATALOG.values(), FAMILIES["window"], T5], ids=[*CATALOG, "window", "t5"])
@torch.inference_mode()
def test_no_catalog_family_reads_a_value_or_copies_from_the_host(architecture, monkeypatch):
    """On the meta device, reading a tensor's value raises, as it does under a recording."""
    shallow = {name: SHALLOW.get(name, value) for name, value in architecture.items()}
    shallow.pop("quantization_config", None)
    backend = TransformersBackend(make_target(architecture=shallow, dtype="bfloat16"), Seat(device="meta"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    prompt = torch.zeros(2, 30, dtype=torch.long, device="meta")
    with _NoCopiesFromTheHost():
        steps = list(backend._recordable_steps(prompt, 3, True))
    assert [step.tokens.shape for step in steps] == [(2, 1)] * 3


ON_A_GPU = [
    *(pytest.param("transformers", fields, id=name) for name, fields in FAMILIES.items()),
    pytest.param("megatron", GPT, id="megatron-gpt", marks=pytest.mark.megatron),
    pytest.param("megatron", LLAMA, id="megatron-llama", marks=pytest.mark.megatron),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "architecture"), ON_A_GPU)
def test_real_graphs_give_the_eager_loops_tokens(backend, architecture):
    with Ranks(make_target(backend=backend, architecture=architecture), "cuda:0") as engine:
        assert engine.call(Worker.loaded).engine.settings["cuda_graphs"]
        assert engine.call(Worker.replay_problem) is None
        # The third request replaces the first one's chain, and the last replays a chain that has outlived it.
        for prompts, count in [(PROMPTS, 2), (PROMPTS * 8, 4), (PROMPTS[::-1], 100), (PROMPTS, 7), (PROMPTS * 8, 4)]:
            tokens, expected = engine.call(_replayed_and_eager, prompts, count)
            assert tokens == expected
        (row,) = engine.call(Worker.measure, [Trial(Cell(16, 32, 2, 3), 0, 1)]).rows
    assert 0 < row.device_s <= row.runtime_s and row.peak_memory_bytes > 0 and row.sm_clock_mhz > 0


def _reserved_bytes_after(worker, lengths):
    for length in lengths:
        worker.backend.generate([[5] * length], 64, 1)
    worker.backend.generate([[5] * lengths[-2]], 64, 1)  # The last recording dropped an older chain than this one.
    return torch.cuda.memory_reserved(), len(worker.backend._chains)


@pytest.mark.gpu
def test_real_graphs_stay_within_their_bound():
    with Ranks(make_target(architecture=GPT), "cuda:0") as engine:
        before, _ = engine.call(_reserved_bytes_after, range(1, 33))
        after, chains = engine.call(_reserved_bytes_after, range(33, 64))
    assert chains == cache.MOST_STEPS // 64 and after < 2 * before
