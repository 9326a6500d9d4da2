import argparse

from helmeff_ray.cli.flags.common import (
    add_prices,
    add_scores,
)


def add_flags(report: argparse.ArgumentParser) -> None:
    report.add_argument("run_dirs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="FILE", help="by default report.html in the first run")
    report.add_argument(
        "--baseline", action="append", metavar="RUN", help="a run to compare the first one with; may be repeated"
    )
    report.add_argument("--suite", metavar="SUITE", help="a folder of HELM runs, for accuracy against efficiency")
    add_scores(report)
    add_prices(report)
