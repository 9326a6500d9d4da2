"""Flags that several verbs take."""

import argparse
from typing import Any

ARCH = "a config.json, a model's folder, a name in the catalog, or a hub id"


class Pairs(argparse.Action):
    """Collects NAME=VALUE into a dict. With `const`, a bare VALUE is stored under that name."""

    def __call__(self, parser: Any, namespace: Any, word: Any, flag: str | None = None) -> None:
        name, equals, text = word.partition("=")
        if not equals and self.const is None:
            parser.error(f"{flag} takes {self.metavar}, not {word!r}")
        convert = {"scale": float, "gpus": int}.get(self.dest, str)
        try:
            pair = {name: convert(text)} if equals else {self.const: convert(word)}
        except ValueError:
            parser.error(f"{flag} takes {self.metavar}, not {word!r}")
        earlier = getattr(namespace, self.dest) or {}
        for key in pair.keys() & earlier.keys():
            if earlier[key] != pair[key]:
                parser.error(
                    f"{flag} takes one value{f' for {key}' * bool(key)}, and was given {earlier[key]} and {pair[key]}"
                )
        setattr(namespace, self.dest, earlier | pair)


def add_columns(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--column", dest="columns", action=Pairs, metavar="NAME=HEADING", help="which column is which")


def add_prices(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--prices", metavar="FILE", help="a YAML price list, over the run's own and the shipped one")
    verb.add_argument("--gpu-usd-per-hour", type=float, metavar="USD", help="the price of one GPU, over any list")


def add_request(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--prompt-tokens", type=int, metavar="P")
    verb.add_argument("--output-tokens", type=int, metavar="O")
    verb.add_argument("--batch-size", type=int, default=1, metavar="B")
    verb.add_argument("--completions", type=int, default=1, metavar="N")
    verb.add_argument("--workload", metavar="FILE", help="a table of token counts, or a HELM run or suite")
    verb.add_argument("--per-request", action="store_true", help="a row for each request, in the file's order")
    verb.add_argument("--by", choices=("scenario", "group"), help="rows of a HELM workload")
    add_columns(verb)
    add_prices(verb)


def add_target(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--target", metavar="NAME", help="one target, or one model's targets; by default all")


def add_from(verb: argparse.ArgumentParser, purpose: str, required: bool = True) -> None:
    verb.add_argument(
        "--from",
        dest="from_runs",
        action="append",
        required=required,
        metavar="RUN",
        help=f"{purpose}; may be repeated",
    )


def add_scores(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--schema", metavar="FILE", help="HELM's schema, for each group's main metric and split")
    verb.add_argument("--metric", metavar="NAME", help="any of HELM's metrics; by default the group's main one")
    verb.add_argument("--map", dest="mapping", action=Pairs, metavar="HELM_MODEL=TARGET")
