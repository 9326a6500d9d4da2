"""Trials from a known cost model."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import helmeff_ray
from helmeff_ray.models.fits.samples import Samples

PROMPTS, OUTPUTS = (16, 256, 512, 1024), (1, 8, 32, 64)


def truth(prompt, output, batch_size=1):
    return 0.02 + 5e-5 * prompt * batch_size + (output - 1) * (0.01 + 2e-4 * batch_size)


def grid_samples(seed, noise=0.03, repeats=5, model=truth, prompts=PROMPTS, outputs=OUTPUTS):
    chance = np.random.default_rng(seed)
    prompt, output = chance.permutation(list(itertools.product(prompts, outputs)) * repeats).T.astype(float)
    nothing = np.full(len(prompt), np.nan)
    return Samples(prompt, output, model(prompt, output) * chance.lognormal(0, noise, len(prompt)), nothing, nothing)


def table_of(samples, **constants):
    columns = {name: getattr(samples, name) for name in ("prompt_tokens", "output_tokens", "runtime_s")}
    return pa.table(columns | {name: [value] * len(samples) for name, value in constants.items()})


def run_of(out, *tables, **options):
    source = Path(f"{out}.parquet")
    pq.write_table(pa.concat_tables(tables), source)
    helmeff_ray.import_(source, out=out, **options)
    return Path(out)
