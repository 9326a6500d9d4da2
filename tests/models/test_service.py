"""Contention, against values worked out by hand."""

import numpy as np
import pytest

from helmeff_ray.models.fits.denoised import find_floor
from helmeff_ray.models.fits.samples import Samples
from helmeff_ray.models.fits.service import variance_of


def one_token_replies(runtime_s):
    ones, unknown = np.ones(len(runtime_s)), np.full(len(runtime_s), np.nan)
    return Samples(100 * ones, ones, runtime_s, unknown, unknown)


def test_contention_is_the_share_of_time_above_the_floor():
    surface = find_floor(one_token_replies(np.full(10, 2.0))).surface
    variance = variance_of(one_token_replies(np.linspace(2, 6, 101)), surface)
    assert variance.model_dump() == pytest.approx({"median_ratio": 2.0, "p95_ratio": 2.9, "contention": 0.5})
