import json
import re
import signal
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.servers.launch import Site, launch_at
from helmeff_ray.errors import InputError
from helmeff_ray.measure import service_job
from helmeff_ray.store.outputs import log_path
from tests.measure.environments import environment_with, environment_with_sglang
from tests.measure.tiny_gguf import write_gguf
from tests.support.batching_server import serve_word
from tests.support.commands import finish, http_status, manifest, rows, running, start, timed, wait_for
from tests.support.engines import LLAMA, make_target, vllm_cpu_environment
from tests.support.ray_cluster import local_cluster

LOAD = ["+sweep=load", "grid.prompt_tokens=40", "grid.output_tokens=4", "load.rate=20", "load.seconds=1"]
GRID = ["~model.distilgpt2", "grid.prompt_tokens=[32,96]", "grid.output_tokens=[1,8]", "sampling.repeats=3"]
LOCAL = "cluster.executor=local"
LLAMA_CPP = ["model.m.serve=llama_cpp", "model.m.id=some/GGUF"]
SGLANG = ["model=llama3_2_1b", "model.llama3_2_1b.serve=sglang"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.m.serve=vlm"], "Did you mean vllm?"),
        (["model.m.serve=[my-server]"], "must take {port}"),
        (["model.m.serve=[s,{port},--api-key=abcdefgh12345678]"], "holds a secret"),
        (["model=paper_gptj_6b"], "megatron cannot be served"),
        (["model=llama3_2_1b", "model.llama3_2_1b.engine.host=0.0.0.0"], "engine.host is not passed through"),
        (["model.m.serve=llama.cpp", "model.m.id=absent.gguf"], "there is no file"),
        ([*LLAMA_CPP, "model.m.tp=2", "model.m.pp=2"], "set either tp or pp"),
        ([*LLAMA_CPP, "model.m.tp=2", "model.m.engine.split_mode=none"], "contradicts tp=2"),
        ([*LLAMA_CPP, "model.m.engine.hf_repo=other/GGUF"], "use the entry's id"),
        ([*LLAMA_CPP, "model.m.python=python3"], "goes only with serve=vllm or serve=sglang"),
        (["model.m.serve=[s,{port}]", "model.m.dtype=[fp16,bf16]"], "does not reach its own command"),
        ([*SGLANG, "model.llama3_2_1b.engine.tp_size=2"], "use the entry's tp and pp"),
        ([*SGLANG, "model.llama3_2_1b.engine.disable_cuda_graph=true"], "use the entry's engine.cuda_graphs"),
    ],
)
def test_what_cannot_be_served_is_refused(cli, words, cause):
    result = cli("plan", *LOAD, *words)
    assert result.code == 2 and cause in result.err


@pytest.mark.cluster
def test_any_command_is_a_target_of_a_grid_and_is_not_called_contention(cli, tmp_path):
    words = [*GRID, serve_word(step_s=0.02), LOCAL, f"run_dir={tmp_path}"]
    result = cli(*words)
    assert result.code == 0 and "served, command" in result.out and "contention" not in result.out + result.err
    assert {row["kind"] for row in rows(tmp_path)} == {"served"} and len(timed(tmp_path)) == 4 * 3
    (row,) = cli("predict", tmp_path, "--prompt-tokens", 96, "--output-tokens", 8, "--format", "json").json
    assert row["token_s"] == pytest.approx(0.0202, rel=0.3)
    assert "starting with the key [key]" in (tmp_path / "logs/m.log").read_text()
    assert cli(*words, "sampling=adaptive", f"run_dir={tmp_path}/adaptive", "budget.requests=40").code == 0


@pytest.mark.cluster
def test_a_crash_is_restarted_and_its_stage_played_again(cli, tmp_path):
    server = serve_word(dies_at=8, death_mark=tmp_path / "died")
    result = cli(*LOAD, server, LOCAL, f"run_dir={tmp_path}/run", "--format", "json")
    assert [(row["requests"], row["failed"]) for row in result.json] == [(20, 0)]
    assert "illegal memory access" in result.err and "Restart 1 of 3" in result.err and "began again" in result.err


@pytest.mark.cluster
def test_a_server_that_will_not_start_says_why_and_the_others_go_on(cli, tmp_path):
    broken = f"model.broken.serve=[{sys.executable},-m,no_such_module,{{port}}]"
    absent = "model.absent.serve=[no-such-program,{port}]"
    result = cli(*LOAD, broken, absent, serve_word(), LOCAL, f"run_dir={tmp_path}")
    assert result.code == 1 and "No module named no_such_module" in result.out and "not found" in result.out
    assert list(manifest(tmp_path)["targets"]["m"]["stages"]) == ["poisson-20"] and "Restart" not in result.err


@pytest.mark.cluster
@pytest.mark.parametrize("executor", ["ray", "local"])
def test_it_listens_on_loopback_with_a_key_and_nothing_outlives_a_killed_driver(tmp_path, executor):
    driver = start(*LOAD, "load.seconds=60", serve_word(), f"cluster.executor={executor}", f"run_dir={tmp_path}")
    try:
        wait_for(lambda: (tmp_path / "spending.jsonl").exists(), "the first request")
        family = psutil.Process(driver.pid).children(recursive=True)
        (server,) = [one for one in running(family) if "tests.support.batching_server" in one.cmdline()]
        (address,) = [one.laddr for one in server.net_connections() if one.status == "LISTEN"]
        assert http_status(address.port, "POST", "/v1/completions") == 401
        key = server.environ()["HELMEFF_SERVER_KEY"]
    finally:
        driver.send_signal(signal.SIGKILL)
    assert address.ip == "127.0.0.1" and key not in "".join(finish(driver)[1:])
    wait_for(lambda: not running(family), "every process to end", 30)
    assert not any(key.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.cluster
def test_sglang_runs_in_its_own_python_with_the_entrys_options_and_its_key_off_the_command_line(cli, tmp_path):
    """SGLang itself needs a GPU, so a stand-in takes its flags, in an environment that has nothing else."""
    python = environment_with_sglang(tmp_path / "environment")
    entry = {"serve": "sglang", "python": python, "engine.kv_cache_dtype": "fp8_e5m2", "engine.cuda_graphs": "false"}
    entry |= {"engine.enable_fp32_lm_head": "false", "engine.disable_radix_cache": "false"}
    words = ["model=qwen3_30b_a3b", *(f"model.qwen3_30b_a3b.{key}={value}" for key, value in entry.items())]
    words += [f"model.qwen3_30b_a3b.{key}" for key in ("tp=1", "architecture.num_hidden_layers=1")]
    result = cli(*LOAD, *words, LOCAL, f"run_dir={tmp_path}/run")
    assert result.code == 0, result.out + result.err
    command, said, *_ = (tmp_path / "run/logs/qwen3_30b_a3b.log").read_text().splitlines()
    assert command.startswith(f"$ {python} ") and "api-key" not in command
    assert json.loads(said).items() >= {
        "load_format": "dummy", "kv_cache_dtype": "fp8_e5m2", "api_key": "[key]",
        "disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True, "disable_radix_cache": False,
        "enable_fp32_lm_head": False, "uniform_experts": "1", "sees_our_libraries": False,
    }.items()  # fmt: skip
    record = manifest(tmp_path / "run")["targets"]["qwen3_30b_a3b"]
    assert record["environment"]["versions"] == {"sglang": "1.0.1"}
    assert record["environment"]["settings"]["expert_routing"] == "uniform_random"
    assert record["limits"] == {"step_tokens": 8192, "max_sequences": 48, "kv_cache_tokens": 50_000}


def test_engine_options_are_checked_against_the_targets_own_python(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fields = "import dataclasses\n@dataclasses.dataclass\nclass {}:\n    {}: int"
    python = environment_with(
        tmp_path / "environment",
        {
            "vllm/engine/arg_utils.py": fields.format("AsyncEngineArgs", "newer_option"),
            "vllm/entrypoints/common/cli_args.py": fields.format("FrontendArgs", "port"),
        },
    )
    entry = ["model=llama3_2_1b", f"model.llama3_2_1b.python={python}"]
    assert cli("plan", *LOAD, *entry, "model.llama3_2_1b.engine.newer_option=1").code == 0
    assert "has no option" in cli("plan", *LOAD, *entry, "model.llama3_2_1b.engine.max_num_seqs=1").err


@pytest.mark.parametrize(
    ("layout", "gpus", "flags"),
    [
        ({"tp": 2}, 2, "--split-mode tensor"),
        ({"tp": 2, "engine": {"split_mode": "row"}}, 2, "--split-mode row"),
        ({"pp": 2}, 2, "--split-mode layer"),
        ({"tp": 2}, 1, None),
        ({}, 0, None),
    ],
)
def test_llama_cpp_is_given_its_layout_and_must_see_its_gpus(tmp_path, monkeypatch, layout, gpus, flags):
    devices = ["BLAS: MKL (0 MiB, 0 MiB free)", *["CUDA0: NVIDIA L4 (22491 MiB, 22300 MiB free)"] * gpus]
    (tmp_path / "llama-server").write_text("\n".join(["#!/bin/sh", *(f"echo '  {line}'" for line in devices)]))
    (tmp_path / "llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    target = make_target({"prompt_tokens": 8, "output_tokens": 8}, serve="llama_cpp", id="some/GGUF", **layout)
    site = Site(target, Seat("cuda:0"), "127.0.0.1", 8000, 0, "m")
    if flags:
        assert flags in " ".join(launch_at(site).words)
    else:
        with pytest.raises(InputError, match=f"shows {gpus}"):
            launch_at(site)


@pytest.mark.llama_cpp
def test_the_real_llama_cpp(cli, tmp_path):
    write_gguf(tmp_path / "tiny.gguf")
    entry = ["model.m.serve=llama_cpp", f"model.m.id={tmp_path}/tiny.gguf", "model.m.engine.parallel=2", LOCAL]
    assert cli(*GRID, *entry, f"run_dir={tmp_path}/run").code == 0
    assert all(row["output_tokens"] == row["requested_output_tokens"] for row in timed(tmp_path / "run"))
    # The toy model is so quick that a short reply can arrive in one read.
    (row,) = cli(*LOAD, *entry, "grid.output_tokens=200", f"run_dir={tmp_path}/run", "--format", "json").json
    assert (row["requests"], row["failed"]) == (20, 0) and row["token_p95_s"] > 0
    assert manifest(tmp_path / "run")["targets"]["m"]["limits"]["max_sequences"] == 2


@pytest.mark.cluster
@pytest.mark.vllm
@pytest.mark.parametrize("nodes", [["n1"], pytest.param(["n1", "n2"], marks=pytest.mark.extended)], ids=len)
def test_the_real_vllm_with_random_weights(cli, tmp_path, monkeypatch, nodes):
    fields = ",".join(f"{name}:{value}" for name, value in (LLAMA | {"max_position_embeddings": 512}).items())
    entry = [
        f"model.m.architecture={{{fields}}}",
        f"model.m.pp={len(nodes)}",
        "model.m.variants.few.engine.max_num_seqs=8",
    ]
    stage = ["grid.prompt_tokens=300", "load.shared_prefix=0.9", "load.rate=4", "load.seconds=3"]
    statuses, access_to = [], service_job._access_to

    def after_requests_without_the_key(target, ready, *others):
        routes = [("POST", "/invocations"), ("POST", "/tokenize"), ("GET", "/metrics"), ("GET", "/helmeff/settings")]
        own_port = int(re.search(r"--port (\d+)", log_path(tmp_path, target.name).read_text())[1])
        for port in {own_port, urlsplit(ready.origin).port}:
            statuses.extend(http_status(port, *route) for route in routes)
        return access_to(target, ready, *others)

    monkeypatch.setattr(service_job, "_access_to", after_requests_without_the_key)
    # As for scoring: the driver is on a node of its own, so every request passes the gateway.
    monkeypatch.setattr(service_job.ServiceJob, "reachable_from_driver", True)
    with local_cluster(dict.fromkeys(nodes, 1), vllm_cpu_environment()) as cluster:
        result = cli(*LOAD, *entry, *stage, cluster.word, f"run_dir={tmp_path}", "--format", "json")
        wait_for(cluster.idle, "every GPU to be released", 20)
    (row,) = result.json
    assert (row["target"], row["error"], row.get("failed")) == ("m/few", None, 0) and row["cached_share"] > 0.5
    record = manifest(tmp_path)["targets"]["m/few"]
    assert sorted(record["loads"][0]["nodes"]) == nodes and "test-only" in record["caveat"]
    assert record["server_context_tokens"] == 512
    assert record["limits"]["max_sequences"] == 8 and record["limits"]["kv_cache_tokens"] > 512
    assert statuses == [401] * 8
    # vLLM's own default on a CPU, where our in-process engine has 8,192.
    settings = record["environment"]["settings"]
    assert record["limits"]["step_tokens"] == settings["max_num_batched_tokens"] == 2048 * len(nodes)
    assert (settings["sized_for"], settings["flashinfer"]) == ("server_defaults", "unsupported")
