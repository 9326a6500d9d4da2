"""Runs against one URL are pooled only where their times agree. The truth shares no code with the simulator."""

from dataclasses import replace

import numpy as np
import pytest

import helmeff_ray
from helmeff_ray.store.manifest import StageRecord, TargetRecord
from helmeff_ray.workload.workload import Workload
from tests.importers.test_merging import edit_manifest
from tests.simulator.truth import SMALL, stored
from tests.support.known import grid_samples, run_of, table_of, truth

SETTINGS = {"model": "m", "kind": "denoised", "backend": "openai-chat", "url": "http://localhost:8000/v1"}
SLOWER = replace(SMALL, base_s=0.035, sequence_s=1e-3)


def load_test(folder, server, rate, seed):
    traffic = Workload(np.array([100, 300]), np.array([20, 40])).at_rate(rate, 12, np.random.default_rng(seed))
    record = TargetRecord(settings=SETTINGS, environment={"device": "localhost"})
    record.stages["stage"] = StageRecord(arrivals="poisson", rate=rate, seconds=12)
    return stored(folder, {"m": (record, {"stage": server.rows(traffic)})})


@pytest.mark.parametrize(
    ("server", "rate", "pooled"),
    [
        (SMALL, 3, True),
        (SMALL, 7, True),
        (SLOWER, 3, False),
        # Its higher rate could explain its slower times, so only a model of the server can tell.
        (SLOWER, 7, False),
        (replace(SMALL, max_sequences=2), 3, False),
    ],
)
def test_stages_behind_one_url(tmp_path, server, rate, pooled):
    runs = [load_test(tmp_path / "one", SMALL, 3, seed=1), load_test(tmp_path / "two", server, rate, seed=2)]
    merged = helmeff_ray.import_(runs, out=tmp_path / "both").to_pylist()
    assert {row["target"]: row["stages"] for row in merged} == ({"m": 2} if pooled else {"m": 1, "m/two": 1})


@pytest.mark.parametrize(("ratio", "targets"), [(1.05, ["m"]), (1.6, ["m", "m/two"])])
def test_grids_behind_one_url(tmp_path, ratio, targets):
    for seed, (name, scale) in enumerate({"one": 1.0, "two": ratio}.items()):
        samples = grid_samples(seed, model=lambda prompt, output, scale=scale: scale * truth(prompt, output))
        run = run_of(tmp_path / name, table_of(samples, target="m"), kind="denoised")
        edit_manifest(run, lambda edited: edited["targets"]["m"]["settings"].update(SETTINGS))
    merged = helmeff_ray.import_([tmp_path / "one", tmp_path / "two"], out=tmp_path / "both")
    assert merged["target"].to_pylist() == targets
