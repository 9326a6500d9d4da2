"""Whose price applies, and what is said of one that does not."""

import shutil

import pytest

import helmeff_ray
from helmeff_ray.config.prices import Price
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.prices.price_list import PriceList
from helmeff_ray.models.prices.sources import shipped_prices
from helmeff_ray.store.migration import EARLIER_PRICE_LISTS
from helmeff_ray.targets.load_config import load_config
from tests.release.folders import copy_of, edited_manifest
from tests.support.known import grid_samples, run_of, table_of

REQUEST = ["--prompt-tokens", 64, "--output-tokens", 16, "--format", "json"]


@pytest.fixture(scope="module")
def pcie(tmp_path_factory):
    tables = (table_of(grid_samples(0), target=name) for name in ("Small", "other"))
    return run_of(tmp_path_factory.mktemp("prices") / "run", *tables, device="NVIDIA H100 PCIe")


@pytest.fixture
def ask(cli, tmp_path):
    def asked(run, prices=None, *words):
        if prices is not None:
            (tmp_path / "prices.yaml").write_text(prices)
            words = ("--prices", tmp_path / "prices.yaml", *words)
        return cli("predict", run, *REQUEST, *words)

    return asked


def hourly(result, target="Small"):
    (row,) = [row for row in result.json if row["target"] == target]
    return pytest.approx(3600 * row["cost_usd"] / row["runtime_s"])


def on(device, **fields):
    return CostModel(target="m", model="m", backend="b", kind="idealized", device=device, gpus=1, **fields)


def test_the_users_general_entry_beats_a_specific_shipped_one(ask, pcie):
    result = ask(pcie, "H100: {usd_per_hour: 2.5}")
    assert hourly(result) == 2.5 and not result.err
    row = result.json[0]
    assert (row["price_date"], row["price_source"]) == (None, None)
    assert row["energy_j"] == pytest.approx(350 * row["runtime_s"])


def test_the_most_specific_of_the_users_entries_wins_and_the_flag_over_all(ask, pcie):
    prices = "SMALL: {usd_per_hour: 1}\nh100 pcie: {usd_per_hour: 2}\nNVIDIA H100: {usd_per_hour: 3}"
    result = ask(pcie, prices)
    assert (hourly(result), hourly(result, "other")) == (1, 2)
    by_token = "small: {input_usd_per_million: 1, output_usd_per_million: 2}"
    assert ask(pcie, by_token, "--target", "Small").json[0]["cost_usd"] == pytest.approx(96e-6)
    assert hourly(ask(pcie, by_token, "--gpu-usd-per-hour", 4)) == 4


@pytest.mark.parametrize(
    ("key", "device", "applies"),
    [
        ("h100", "NVIDIA H100 80GB HBM3", True),
        ("H100 SXM", "NVIDIA H100 80GB HBM3", True),
        ("h100-sxm5 80 GB", "NVIDIA H100 80GB HBM3", True),
        ("A100 SXM", "NVIDIA A100-SXM4-40GB", True),
        ("NVIDIA A100", "A100", True),
        ("H100 SXM", "NVIDIA H100 PCIe", False),
        ("H100 SXM", "NVIDIA H100 NVL", False),
        ("A10", "NVIDIA A100-SXM4-40GB", False),
        ("*", "NVIDIA A100-SXM4-40GB", False),
    ],
)
def test_names_of_gpus(key, device, applies):
    price = PriceList({}, {key: Price(usd_per_hour=0.01)}).price_of(on(device))
    assert (price.usd_per_hour == 0.01) == applies


def test_a_stored_config_counts_only_where_the_user_changed_it(ask, pcie, tmp_path):
    run = shutil.copytree(pcie, tmp_path / "run")

    def store(entries, command="helmeff"):
        with edited_manifest(run) as stored:
            stored["config"] = {"prices": {name: price.model_dump() for name, price in entries.items()}}
            stored["starts"][-1]["command"] = command

    released = EARLIER_PRICE_LISTS[0]
    store(released)
    result = ask(run)
    assert hourly(result) == shipped_prices()["H100 PCIe"].usd_per_hour and not result.err
    store(released | {"H100": released["H100"].model_copy(update={"usd_per_hour": 2.0})})
    result = ask(run)
    assert hourly(result) == 2 and result.json[0]["price_date"] is None
    store(released, "helmeff prices.H100.usd_per_hour=12.29")
    assert hourly(ask(run)) == 12.29
    store(load_config(["prices.Small.usd_per_hour=3", "prices.smal.usd_per_hour=4"]).prices)
    result = ask(run)
    assert hourly(result) == 3 and "smal: in the run's config, but applies to no" in result.err
    assert hourly(ask(run, "h100: {usd_per_hour: 5}")) == 5


def test_an_entry_that_applies_to_nothing_is_named(ask, pcie):
    prices = "H10: {usd_per_hour: 1}\n4090: {usd_per_hour: 1}\nother: {usd_per_hour: 1}\napi: {watts: 9}"
    warnings = ask(pcie, prices, "--target", "Small").err
    assert "H10, 4090, api: in --prices, but applies to no GPU or target here (NVIDIA H100 PCIe, Small" in warnings
    assert "H100: in --prices, but gives no price" in ask(pcie, "H100: {usd_per_hour: }").err
    assert "needs input_usd_per_million and output" in ask(pcie, "other: {input_usd_per_million: 1}").err


def test_an_endpoint_is_priced_by_the_hour_or_says_why_not(ask, tmp_path):
    api = copy_of("api", tmp_path)
    result = ask(api, None, "--gpu-usd-per-hour", 2)
    assert "api: --gpu-usd-per-hour does not price it, since an endpoint does not say how many GPUs" in result.err
    assert result.json[0]["cost_usd"] == pytest.approx((64 + 4 * 16) / 1e6)
    assert hourly(ask(api, "API: {usd_per_hour: 6}"), "api") == 6
    served = run_of(tmp_path / "served", table_of(grid_samples(0), target="api"), kind="denoised", gpus=4)
    assert hourly(ask(served, None, "--gpu-usd-per-hour", 2), "api") == 8


def test_one_side_of_a_token_price_replaces_that_side_only():
    model = on(None, price=Price(input_usd_per_million=1, output_usd_per_million=4, date="2026-01"))
    price = PriceList({}, {"m": Price(output_usd_per_million=9)})(model)
    assert (price.of(1e6, 0), price.of(0, 1e6), price.date) == (1, 9, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("H100: {usd_per_hour: 1}\nh100: {usd_per_hour: 2}", "line 2: h100 is given twice"),
        ("H100: {usd_per_hour: 1, usd_per_hour: 2}", "usd_per_hour is given twice"),
        ("H100: {usd_per_hour: 2,99}", "is not a price list"),
        ("H100: {usd_per_hour: 1, date: 2026-13-01}", "is not a price list"),
        ("", "is not a price list"),
    ],
)
def test_a_doubtful_file_is_refused(pcie, tmp_path, text, message):
    (tmp_path / "prices.yaml").write_text(text)
    with pytest.raises(helmeff_ray.InputError, match=message):
        helmeff_ray.predict(pcie, prompt_tokens=1, output_tokens=1, prices=tmp_path / "prices.yaml")


def test_every_shipped_price_has_a_date_and_a_source():
    priced = [price for price in shipped_prices().values() if price.usd_per_hour]
    assert priced and all(price.date and price.source for price in priced)
    assert PriceList({}, {}).price_of(on("NVIDIA A100-SXM4-40GB")) == shipped_prices()["A100 40GB"]
