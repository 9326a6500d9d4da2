"""A scored run that a release stored gives the same scores, and a resume would not ask its questions again."""

import json

import pytest

import helmeff_ray
from helmeff_ray.api.prepare import targets_of
from helmeff_ray.helm.scoring.stored import scored_entries
from helmeff_ray.store.run import Run
from helmeff_ray.targets.load_config import load_config
from tests.release.folders import STORED, copy_of
from tests.release.scored_folder import ASTRONOMY, SCORE


def test_a_scored_run_answers_the_same_and_keeps_its_entries(tmp_path):
    run = copy_of("scored", tmp_path)
    released = json.loads((STORED / "scored_answers.json").read_text())
    for then, now in zip(released, helmeff_ray.tradeoff(run).to_pylist(), strict=True):
        assert 0 < then["score"] < 1
        for key, value in then.items():
            assert now[key] == (pytest.approx(value) if isinstance(value, float) else value), key
    assert helmeff_ray.status(run)["scored_entries"].to_pylist() == [1]
    config = load_config([*SCORE, ASTRONOMY, f"model.api.url={Run.open(run).targets['api'].url}/completions"])
    (target,) = targets_of(config)
    assert scored_entries(run, target, config.score.max_instances) == {"mmlu:subject=astronomy"}
