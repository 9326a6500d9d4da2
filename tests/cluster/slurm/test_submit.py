"""What `submit` does before it needs a Slurm."""

import subprocess

import pytest

from helmeff_ray.cluster.slurm import node
from tests.support import stand_in


def test_site_settings_reach_the_script_as_text(cli, tmp_path):
    (tmp_path / "slurm").mkdir()
    site = "account: a b\nconstraint: a100&ib\ntime: 12:00:00\nmodules: ['cuda/13; rm x']\ndirectives: [--exclusive]\n"
    (tmp_path / "slurm/site.yaml").write_text(site)
    run = tmp_path / "$(oops) 'run'"
    result = cli("submit", "slurm=site", f"run_dir={run}", "--config-dir", tmp_path, "--dry-run")
    for line in ["--time=12:00:00", '--account="a b"', '--constraint="a100&ib"', "--gres=gpu:8", "--exclusive"]:
        assert f"#SBATCH {line}\n" in result.out
    settings = "module() { printf '%s\\n' \"$2\"; }\n" + result.out.partition("# ---- The job")[0]
    shell = subprocess.run(["bash", "-c", settings + "printf '%s\\n' \"${sweep[@]}\""], capture_output=True, text=True)
    assert {"cuda/13; rm x", f"run_dir={run}"} <= set(shell.stdout.splitlines())
    assert not run.exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["+sweep=full", "slurm.nodes=2"], "paper_mt_nlg needs 24 GPUs"),
        (["+sweep=full", "slurm.nodes=4", "slurm.gpu_type=h100"], "cluster.accelerator=H100"),
        (["+sweep=full", "slurm.nodes=4", "slurm.gpu_type=a100_40gb"], "its weights need 41 GiB"),
        (["slurm.time=43200"], "unquoted"),
        (["slurm.time=2:00"], "minutes and seconds"),
        (["slurm.time=soon"], "not a Slurm time"),
        (["slurm.account=a\nrm x"], "one line"),
        (["slurm.directives=[exclusive]"], "--name"),
        (["slurm.partiton=gpu"], "Did you mean partition?"),
    ],
)
def test_mistakes_are_found_before_the_queue(cli, words, cause):
    result = cli("submit", *words, "slurm.python=python", "--dry-run")
    assert result.code == 2 and cause in result.err


def test_without_sbatch_it_says_so_and_leaves_no_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli("submit", *stand_in.only(), f"run_dir={tmp_path}/run")
    assert result.code == 2 and "sbatch is not on the PATH" in result.err
    assert not (tmp_path / "run").exists()


def test_a_job_is_followed_and_guarded_on_the_cluster_that_took_it(cli, tmp_path, monkeypatch):
    """Several clusters need Slurm's accounting database. These answer as its commands do, and job 7 is on each."""
    state = "JobState=%s Reason=None Restarts=0 ExitCode=%s:0"
    programs = {
        "sbatch": "echo '7;far'",
        "scontrol": f"if [ $1 = --clusters=far ]; then cat {tmp_path}/far; else echo {state % ('COMPLETED', 0)}; fi",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    words = ["submit", *stand_in.only(), f"run_dir={tmp_path}/run"]
    (tmp_path / "far").write_text(state % ("FAILED", 3))
    assert cli(*words, "slurm.directives=['--clusters=near,far']", "--wait").code == 3
    (tmp_path / "far").write_text(state % ("PENDING", 0))
    assert "still PENDING. Wait for it, or `scancel --clusters=far 7`" in cli(*words).err
    assert "PENDING" in cli("status", tmp_path / "run").out


def test_it_says_when_a_fetch_is_needed(cli, tmp_path, monkeypatch):
    parts = {row["part"] for row in cli("fetch", "+sweep=quick", "--format", "json").json}
    assert parts == {"weights", "tokenizer"}
    assert "fetch" not in cli("submit", "--dry-run").err
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "first run: helmeff fetch prompts.source=books" in cli("submit", "prompts.source=books", "--dry-run").err


@pytest.mark.parametrize(
    ("hint", "bound_to", "cpus"), [("nomultithread", 32, 32), ("nomultithread", 4, None), ("", 32, None)]
)
def test_idle_hyperthreads_are_not_taken_for_missing_cpus(monkeypatch, hint, bound_to, cpus):
    monkeypatch.setattr("os.environ", {"SLURM_CPUS_ON_NODE": "64", "SLURM_HINT": hint})
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(bound_to))
    if cpus:
        node._check_cpus()
        assert f"--num-cpus={cpus}" in node._allocation()
    else:
        with pytest.raises(node.StartFailed, match=f"bound to {bound_to}"):
            node._check_cpus()
