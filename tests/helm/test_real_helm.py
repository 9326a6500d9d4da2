import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import helmeff_ray
from helmeff_ray.models.cost.model_file import load_models
from helmeff_ray.store.run import Run
from tests.support.commands import ROOT
from tests.support.known import grid_samples, run_of, table_of, truth

pytestmark = pytest.mark.helm

ESTIMATOR = """
import json, sys
from types import SimpleNamespace as N
from helm.benchmark.metrics import efficiency_metrics
f = efficiency_metrics._compute_estimated_time_from_prompt_size_and_num_output_tokens
entries = json.load(open(sys.argv[1]))
print(json.dumps({
    name: [f(N(request=N(model_deployment=name)), entries, *request) for request in json.loads(sys.argv[2])]
    for name in entries
}))
"""


def helm(program, *words, cwd=None):
    command = [ROOT / ".venv-helm/bin" / program, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def package():
    return Path(helm("python", "-c", "import helm; print(helm.__path__[0])").strip()) / "benchmark"


def test_our_estimator_equals_helms_on_its_own_files(package, tmp_path):
    entries = {}
    for kind in ("idealized", "denoised"):
        published = json.loads((package / f"efficiency_data/inference_{kind}_runtimes.json").read_text())
        entries |= {f"{name}-{kind}": entry for name, entry in published.items()}
    (tmp_path / "both.json").write_text(json.dumps(entries))
    helmeff_ray.import_(tmp_path / "both.json", out=tmp_path / "run")
    requests = np.random.default_rng(0).integers([1, 0], [3000, 40], (300, 2))
    theirs = json.loads(helm("python", "-c", ESTIMATOR, tmp_path / "both.json", json.dumps(requests.tolist())))
    for model in load_models(Run.open(tmp_path / "run")):
        assert model.predict(*requests.T.astype(float)).runtime_s == pytest.approx(theirs.pop(model.target), rel=1e-12)
    assert not theirs


def test_helm_summarize_shows_our_numbers(tmp_path):
    run = run_of(tmp_path / "run", table_of(grid_samples(0, 0, prompts=[16, 512], outputs=[1, 8]), target="mine"))
    helmeff_ray.export(run, to="helm", out=tmp_path / "out")
    schema = tmp_path / "out/schema.yaml"
    helm("helm-summarize", "--suite", "helmeff", "-o", tmp_path / "out", "--schema-path", schema, cwd=tmp_path)
    tables = json.loads((tmp_path / "out/runs/helmeff/groups/synthetic_efficiency.json").read_text())
    (table,) = [table for table in tables if "512" in table["title"]]
    headings = [cell["value"] for cell in table["header"]]
    (row,) = [
        dict(zip(headings, (cell.get("value") for cell in row), strict=True))
        for row in table["rows"]
        if "8" in row[0]["value"]
    ]
    assert "mine" in row[headings[0]] and row["Prompt tokens"] == 512
    shown = [value for heading, value in row.items() if heading.startswith(("Observed", "Idealized"))]
    assert shown == pytest.approx([truth(512, 8)] * 2, rel=1e-3)
    helmeff_ray.import_(tmp_path / "out", out=tmp_path / "back", kind="idealized")
    assert helmeff_ray.fit(tmp_path / "back")["output_token_s"][0].as_py() == pytest.approx(0.0102, rel=1e-3)


def test_what_helm_run_writes_is_a_workload(tmp_path):
    entry = "simple1:model=simple/model1,num_train_trials=2,data_augmentation=space"
    helm(
        "helm-run",
        "--run-entries",
        entry,
        "--suite",
        "s",
        "--max-eval-instances",
        4,
        "-o",
        tmp_path / "out",
        cwd=tmp_path,
    )
    run = run_of(tmp_path / "run", table_of(grid_samples(0, 0), target="model1"))
    (folder,) = (tmp_path / "out/runs/s").glob("simple1*")
    means = {
        (stat["name"]["name"], stat["name"]["split"]): stat.get("mean")
        for stat in json.loads((folder / "stats.json").read_text())
        if "perturbation" not in stat["name"]
    }
    rows = helmeff_ray.predict(run, workload=tmp_path / "out", by="scenario").to_pylist()
    plain = [row for row in rows if row["perturbation"] is None]
    assert plain and len(plain) < len(rows)
    for row in plain:
        assert row["prompt_tokens"] == pytest.approx(means["num_prompt_tokens", row["split"]])
        assert row["output_tokens"] == pytest.approx(means["num_output_tokens", row["split"]])
    requests = len(json.loads((folder / "scenario_state.json").read_text())["request_states"])
    assert helmeff_ray.predict(run, workload=folder)["requests"].to_pylist() == [requests]
