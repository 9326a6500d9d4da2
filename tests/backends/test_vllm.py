"""What vLLM is started with, and the count of its KV cache."""

from dataclasses import replace

import pytest

from helmeff_ray.backends.protocol import DoesNotFit, Seat
from helmeff_ray.backends.servers.launch import Site, launch_at
from helmeff_ray.backends.vllm.kv_cache import Group, KvCache
from helmeff_ray.backends.vllm.options import engine_options
from helmeff_ray.backends.worker import Worker
from helmeff_ray.store.set_up import SetUp
from helmeff_ray.targets.cells import Cell, Trial
from tests.support.engines import LLAMA, Ranks, make_target


def options(grid=None, **engine):
    return engine_options(make_target(grid, backend="vllm", architecture=LLAMA, engine=engine), Seat())


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_its_options_do_not_follow_the_grid_and_a_second_load_leaves_nothing_new(cache_home):
    small = options({"prompt_tokens": 4, "output_tokens": 1})
    files = sorted(cache_home.rglob("*"))
    assert options({"prompt_tokens": [4, 100], "output_tokens": 20, "batch_size": [1, 64], "completions": 4}) == small
    assert sorted(cache_home.rglob("*")) == files
    assert small["max_num_seqs"] == 256
    assert options({"prompt_tokens": 4, "output_tokens": 1, "batch_size": 300})["max_num_seqs"] == 512


@pytest.mark.usefixtures("cache_home")
def test_the_users_own_choices_win():
    assert options(cuda_graphs=False)["enforce_eager"] and "cuda_graphs" not in options(cuda_graphs=False)
    own_sizes = {"cudagraph_capture_sizes": [1, 2]}
    assert options(compilation_config=own_sizes)["compilation_config"] == own_sizes
    assert options(compilation_config={"mode": 0})["compilation_config"].keys() == {
        "mode",
        "prefill_cudagraph_capture_token_sizes",
    }
    assert options(max_num_batched_tokens=1000)["compilation_config"]["prefill_cudagraph_capture_token_sizes"][-2:] == [
        992,
        1000,
    ]


FULL, WINDOW, STATE = Group(16, most_blocks=512), Group(16, 72, window_tokens=127), Group(8192, most_blocks=1)


@pytest.mark.parametrize(
    ("groups", "blocks"),
    [([FULL], 10 * 64), ([FULL, FULL], 2 * 640), ([FULL, WINDOW], 640 + 10 * 9 + 64), ([FULL, STATE, STATE], 640 + 20)],
)
def test_every_group_of_a_hybrid_model_draws_on_the_pool(groups, blocks):
    cache = KvCache(blocks, groups, tokens_in_flight=1024, size_bytes=0, longest_sequence=8192, most_sequences=256)
    cache.require_room(sequences=10, tokens=1024)
    with pytest.raises(DoesNotFit, match=f"needs {blocks} blocks"):
        replace(cache, blocks=blocks - 1).require_room(sequences=10, tokens=1024)


def _cache_and_compile_key(worker):
    from vllm.compilation.backends import compute_env_and_config_hashes

    return worker.backend._cache, compute_env_and_config_hashes(worker.backend.llm.llm_engine.vllm_config)[:2]


def _preemptions(worker, cell):
    scheduler, preempted = worker.backend.llm.llm_engine.engine_core.engine_core.scheduler, []
    preempt = scheduler._preempt_request
    scheduler._preempt_request = lambda *args, **options: preempted.append(preempt(*args, **options))
    (row,) = worker.measure([Trial(cell, 0, 1)]).rows
    return row.status, len(preempted)


@pytest.mark.vllm
def test_a_batch_that_would_run_in_turns_fails_alone_and_another_load_has_the_same_compile_key():
    # 3 layers × keys and values × 2 heads × 64 values × 4 bytes, for each token.
    token_bytes, size = 3072, 3 << 20
    model = {"backend": "vllm", "architecture": LLAMA, "engine": {"kv_cache_memory_bytes": size}}
    with Ranks(make_target(**model)) as engine:
        cache, key = engine.call(_cache_and_compile_key)
        assert engine.call(Worker.loaded).engine.sizes["kv_cache_bytes"] == size
        assert (cache.blocks + 1) * cache.groups[0].block_tokens * token_bytes == size
        most = cache.blocks // -(-128 // cache.groups[0].block_tokens)
        assert engine.call(_preemptions, Cell(120, 8, most + 1))[0] == "out_of_memory"
        assert engine.call(_preemptions, Cell(120, 8, most)) == ("ok", 0)
    with Ranks(make_target({"prompt_tokens": 4, "output_tokens": 1, "batch_size": 20}, **model)) as engine:
        assert engine.call(_cache_and_compile_key)[1] == key


@pytest.mark.vllm
def test_the_real_engines_groups_are_read_for_a_model_with_windows():
    hybrid = LLAMA | {"model_type": "qwen2", "num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 32}
    with Ranks(make_target(backend="vllm", architecture=hybrid | {"max_window_layers": 2})) as engine:
        cache, _ = engine.call(_cache_and_compile_key)
    assert sorted(group.window_tokens or 0 for group in cache.groups) == [0, 31]


@pytest.mark.gpu
@pytest.mark.vllm
def test_on_a_gpu_short_prefills_have_graphs():
    with Ranks(make_target(backend="vllm", architecture=LLAMA | {"max_position_embeddings": 4096}), "cuda:0") as engine:
        assert engine.call(Worker.loaded).engine.settings["graphed_prefill_tokens"] == 2048


@pytest.mark.usefixtures("cache_home")
def test_a_served_run_of_the_last_release_resumes_and_is_not_pooled_with_a_new_one():
    stored = {"cuda_graphs": True, "kv_cache_dtype": "auto", "quantization": None, "max_num_batched_tokens": 8192}
    stored |= {"max_num_seqs": 256, "sized_for": "deployment", "revision": None}
    target = make_target({"prompt_tokens": 4, "output_tokens": 1}, serve="vllm", architecture=LLAMA)

    def launch(begun_with):
        site = Site(replace(target, begun_with=begun_with), Seat("cuda:0"), "127.0.0.1", 8000, 0, "m")
        return launch_at(site)

    def set_up(settings):
        return SetUp(target.settings(), {"settings": settings})

    resumed, new = launch(stored), launch({})
    assert set_up(stored).differences(set_up(resumed.engine.settings)) == []
    assert set_up(stored).stack() != set_up(new.engine.settings).stack()
    ours = {"--max-num-seqs", "--max-num-batched-tokens", "--compilation-config"}
    assert ours <= set(resumed.words) and ours.isdisjoint(new.words)
