"""A request is billed by the tier of its own prompt, and cached input at its own rate."""

import numpy as np
import pytest

from helmeff_ray.config.prices import Price
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.prices.price_list import PriceList
from helmeff_ray.simulator.costs import CostColumns
from helmeff_ray.store.migration import complete_fit
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.workload.workload import Workload
from tests.support.commands import rows

HAIKU = "claude_haiku_5_5"
KEY = "Qm27xVb90LLt4cRw8uZe"


def shipped(*words):
    return load_config(["+sweep=api", "model=endpoints", *words]).model


def test_tiers_and_cache_rates_apply_to_each_request():
    models = shipped()
    price = models[HAIKU].price
    prompts = np.array([100_000, 100_001, 150_000, 10_000])
    cached, written = np.array([0, 0, 100_000, 6000]), np.array([0, 0, 40_000, 2000])
    millionths = [10_000 + 500, 50_000.5 + 2500, 5000 + 5000 + 25_000 + 2500, 200 + 60 + 250 + 500]
    assert 1e6 * price.of(prompts, 1000, cached, written) == pytest.approx(millionths)
    assert models["gpt_6_luna"].price.of(1e6, 1e6, 5e5) == pytest.approx(0.1 + 0.01 + 0.75)

    # The mean prompt is below the tier, and one request in four is above it.
    traffic = Workload(np.array([1000, 200_000]), np.array([100, 100]), counts=np.array([3, 1]))
    assert 4e6 * CostColumns(price, None, traffic).request_usd(price) == pytest.approx(450 + 100_250)

    # As an earlier release stored it.
    flat = Price(input_usd_per_million=0.1, output_usd_per_million=0.5, date="2026-10")
    model = CostModel(
        target="t",
        model="t",
        backend="anthropic",
        kind="denoised",
        id="claude-haiku-5-5",
        price=flat,
        cuda_graphs=False,
    )
    complete_fit(model, None)
    assert PriceList({}, {})(model).of(150_000, 0) == pytest.approx(0.075)

    rates = {"input_usd_per_million": 1, "output_usd_per_million": 2}
    typed = shipped(*(f"model.{HAIKU}.price.{name}={usd}" for name, usd in rates.items()))[HAIKU].price
    from_file = PriceList({}, {"t": Price(**rates)})(model)
    assert [own.of(1e6, 1e6, 5e5) for own in (typed, from_file)] == pytest.approx([3, 3])


@pytest.mark.slow
def test_the_budget_holds_for_long_prompts_and_the_providers_key_stays_home(cli, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    provider.prompt_token_s = 0
    words = ["+sweep=api", "model=endpoints", f"model.{HAIKU}.url={provider.url}", "budget.usd=0.3", "sampling=fixed"]
    words += ["grid.prompt_tokens=150000", "grid.output_tokens=2", "cluster.executor=local", f"run_dir={tmp_path}"]
    assert cli(*words, "~model.claude_haiku_4_5").code == 0
    billed = [(provider.count(seen.prompt) * 0.5 + 2 * 2.5) / 1e6 for seen in provider.seen]
    assert 0.15 < sum(billed) <= 0.3
    assert sorted(row["cost_usd"] for row in rows(tmp_path)) == pytest.approx(sorted(billed))
    assert KEY not in str([seen.headers for seen in provider.seen])
