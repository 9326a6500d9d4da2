import argparse

from helmeff_ray.cli.flags.common import add_columns, add_prices, add_target


def _add_shared(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("words", nargs="+", metavar="RUN")
    verb.add_argument("--workload", required=True, metavar="FILE", help="a table of token counts, and perhaps of times")
    verb.add_argument("--first-token-s", type=float, metavar="S", help="the limit on the wait for the first token")
    verb.add_argument("--token-s", type=float, metavar="S", help="the limit on a request's time per later token")
    verb.add_argument("--arrivals", choices=("poisson", "constant"), default="poisson", help="at a rate")
    add_target(verb)
    add_columns(verb)


def add_simulate_flags(simulate: argparse.ArgumentParser) -> None:
    _add_shared(simulate)
    simulate.add_argument("--rate", type=float, action="append", metavar="R", help="requests a second; may be repeated")
    simulate.add_argument("--concurrency", type=int, action="append", metavar="N", help="users; may be repeated")
    simulate.add_argument("--speed", type=float, metavar="X", help="of the workload's own arrival times")
    simulate.add_argument("--replicas", type=int, default=1, metavar="N", help="which share the load")
    simulate.add_argument("--seconds", type=float, metavar="S", help="by default a steady state, or the whole trace")
    simulate.add_argument("--seed", type=int, default=0, metavar="N")
    simulate.add_argument("--per-request", action="store_true", help="a row for each request, in order of arrival")


def add_capacity_flags(capacity: argparse.ArgumentParser) -> None:
    _add_shared(capacity)
    capacity.add_argument("--percentile", type=float, default=95, metavar="P", help="of each time, inside its limit")
    capacity.add_argument(
        "--rate",
        type=float,
        action="append",
        metavar="R",
        help="requests a second; may be repeated; by default a trace's peak",
    )
    add_prices(capacity)
