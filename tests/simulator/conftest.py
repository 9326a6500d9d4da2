import pytest

from helmeff_ray.config.prices import Price
from helmeff_ray.simulator.calibration.cache import calibration_of
from helmeff_ray.store.manifest import TargetRecord
from helmeff_ray.store.run import Run
from tests.simulator.truth import SMALL, probed, stored


@pytest.fixture(scope="session")
def probe_run(tmp_path_factory):
    """A probe of SMALL on two H100s that state no limit, beside a priced API. Its calibration is kept."""
    record, rows = probed(SMALL, context_tokens=2048)
    record.settings = {"model": "m", "kind": "served", "backend": "vllm", "serve": "vllm"}
    record.environment = {"device": "NVIDIA H100 80GB HBM3", "gpus": 2}
    api = TargetRecord(
        settings={"model": "api", "kind": "denoised", "backend": "api"},
        price=Price(input_usd_per_million=2, output_usd_per_million=10),
    )
    command = "helmeff +sweep=serving 'model.m.id=my model' load.step_tokens=null run_dir=there"
    run_dir = stored(tmp_path_factory.mktemp("probe") / "run", {"m": (record, rows), "api": (api, {})}, command)
    calibration_of(Run.open(run_dir).targets["m"])
    return run_dir


@pytest.fixture
def calibration(probe_run):
    return calibration_of(Run.open(probe_run).targets["m"])
