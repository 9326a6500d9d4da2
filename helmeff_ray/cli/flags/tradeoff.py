import argparse

from helmeff_ray.cli.flags.common import (
    add_from,
    add_prices,
    add_scores,
)


def add_flags(tradeoff: argparse.ArgumentParser) -> None:
    tradeoff.add_argument("suite", metavar="RUN", help="a run of +sweep=score, or a folder of HELM runs")
    add_from(tradeoff, "the run with the cost models, by default RUN itself", required=False)
    add_scores(tradeoff)
    tradeoff.add_argument("--against", choices=("runtime", "dollars", "energy"), default="runtime")
    tradeoff.add_argument("--group", metavar="NAME", help="one of HELM's groups; by default all")
    tradeoff.add_argument("--split", metavar="NAME", help="by default the group's main one, or test")
    tradeoff.add_argument("--perturbation", metavar="NAME", help="such as robustness or fairness")
    tradeoff.add_argument("--lower-is-better", action="store_true", default=None, help="where no schema says so")
    add_prices(tradeoff)
