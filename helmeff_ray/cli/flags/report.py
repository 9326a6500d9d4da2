import argparse

from helmeff_ray.cli.flags.common import add_columns, add_prices, add_scores


def add_flags(report: argparse.ArgumentParser) -> None:
    report.add_argument("run_dirs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="FILE", help="by default report.html in the first run")
    report.add_argument(
        "--baseline", action="append", metavar="RUN", help="a run to compare the others with; may be repeated"
    )
    report.add_argument("--suite", metavar="SUITE", help="a folder of HELM runs, for accuracy against efficiency")
    add_scores(report)
    add_prices(report)
    report.add_argument("--workload", metavar="FILE", help="the requests to simulate; by default the measured stages'")
    add_columns(report)
    report.add_argument("--first-token-s", type=float, metavar="S", help="a limit, to rank the targets by capacity")
    report.add_argument("--token-s", type=float, metavar="S", help="the limit on a request's time per later token")
    report.add_argument("--percentile", type=float, metavar="P", help="of each time, inside its limit; by default 95")
    report.add_argument("--rate", type=float, metavar="R", help="requests a second, for the replicas and GPUs")
