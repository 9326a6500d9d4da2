"""The verbs and their flags. Each flag is named after the argument of the Python function that it feeds."""

import argparse
import textwrap
from typing import Any, NoReturn

from helmeff_ray.errors import InputError, suggest
from helmeff_ray.resources import config_groups

_EXAMPLES = """examples:
  helmeff +sweep=quick
  helmeff +sweep=helm model=[gpt2,facebook/opt-125m] run_dir=results/mine
  helmeff plan +sweep=full cluster.accelerator=H100
  helmeff predict results/mine --prompt-tokens 500 --output-tokens 50

exit codes: 0 done, 1 a target or a check failed, or a regression, 2 bad input, 75 stopped early and resumable"""
HYDRA_FLAGS = ("multirun", "cfg", "package", "info", "resolve")
_ARCH = "a config.json, a model's folder, a name in the catalog, or a hub id"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _groups() -> str:
    lines = [
        textwrap.fill(", ".join(names), 100, initial_indent=f"  {group:<10}", subsequent_indent=" " * 12)
        for group, names in config_groups().items()
    ]
    return "\n".join(["config groups (+sweep=NAME, model=[a,b], grid=NAME, ...):", *lines])


class _Pairs(argparse.Action):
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
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | pair)


class _Joined(argparse.Action):
    """--tp 1 2, --tp 1,2 and --tp 1 --tp 2 are the same."""

    def __call__(self, parser: Any, namespace: Any, lists: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        values = [value for values in lists for value in values]
        setattr(namespace, self.dest, [*earlier, *values] if isinstance(earlier, list) else values)


def _add_hydra_flags(verb: argparse.ArgumentParser) -> None:
    flags = verb.add_argument_group("as in Hydra")
    flags.add_argument("-m", "--multirun", action="store_true", help="a run of its own for each combination of a,b")
    flags.add_argument("-c", "--cfg", choices=("job", "all"), help="print the config, and do nothing")
    flags.add_argument("-p", "--package", metavar="KEY", help="only this part of it")
    subjects = ("all", "config", "defaults", "defaults-tree", "groups", "searchpath")
    flags.add_argument("-i", "--info", nargs="?", const="all", choices=subjects, help="print where it comes from")
    flags.add_argument("--resolve", action="store_true", help="changes nothing: the config is always resolved")


def _whole_numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes whole numbers, not {text!r}") from None


def _add_columns(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--column", dest="columns", action=_Pairs, metavar="NAME=HEADING", help="which column is which")


def _add_prices(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--prices", metavar="FILE", help="a YAML price list, over the run's own and the shipped one")
    verb.add_argument("--gpu-usd-per-hour", type=float, metavar="USD", help="the price of one GPU, over any list")


def _add_request(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--prompt-tokens", type=int, metavar="P")
    verb.add_argument("--output-tokens", type=int, metavar="O")
    verb.add_argument("--batch-size", type=int, default=1, metavar="B")
    verb.add_argument("--completions", type=int, default=1, metavar="N")
    verb.add_argument("--workload", metavar="FILE", help="a table of token counts, or a HELM run or suite")
    verb.add_argument("--per-request", action="store_true", help="a row for each request, in the file's order")
    verb.add_argument("--by", choices=("scenario", "group"), help="rows of a HELM workload")
    _add_columns(verb)
    _add_prices(verb)


def _add_target(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--target", metavar="NAME", help="one target, or one model's targets; by default all")


def _add_from(verb: argparse.ArgumentParser, purpose: str, required: bool = True) -> None:
    verb.add_argument(
        "--from",
        dest="from_runs",
        action="append",
        required=required,
        metavar="RUN",
        help=f"{purpose}; may be repeated",
    )


def _add_scores(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--schema", metavar="FILE", help="HELM's schema, for each group's main metric and split")
    verb.add_argument("--metric", metavar="NAME", help="any of HELM's metrics; by default the group's main one")
    verb.add_argument("--map", dest="mapping", action=_Pairs, metavar="HELM_MODEL=TARGET")


def _build() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(
        prog="helmeff",
        description="How long an LLM request takes, and what it costs. With no verb, it means `run`.",
        epilog=f"{_groups()}\n\n{_EXAMPLES}",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument(
        "-sc", "--shell-completion", metavar="install=bash", help="print a script for the shell to eval"
    )
    subparsers = parser.add_subparsers(title="verbs", metavar="VERB")

    def verb(name: str, summary: str, sweep: bool = False, run: bool = False) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = subparsers.add_parser(
            name, help=summary, description=summary, epilog=_groups() if sweep else None
        )
        if sweep:
            added.add_argument("words", nargs="*", metavar="+sweep=NAME | key=value")
            added.add_argument("--config-dir", metavar="DIR", help="a folder with your own sweep/, model/, ... files")
            _add_hydra_flags(added)
        if run:
            added.add_argument("run_dir", metavar="RUN", help="a run folder")
        added.add_argument("--format", choices=("table", "json", "csv"), default="table")
        return added

    verb("run", "measure a sweep, or resume it, and fit a cost model", sweep=True)
    plan = verb("plan", "show what a sweep would run, and its time and cost; measures nothing", sweep=True)
    _add_from(plan, "an earlier run to estimate the time from", required=False)
    verb("fetch", "download a sweep's models, tokenizers and prompt text, to run it offline", sweep=True)
    verb("doctor", "check this machine, or the cluster, for a sweep; takes a few minutes", sweep=True)
    submit = verb("submit", "run a sweep as a Slurm job", sweep=True)
    submit.add_argument("--dry-run", action="store_true", help="print the script and submit nothing")
    submit.add_argument("--wait", action="store_true", help="follow the job, and exit with its code")
    verb("status", "a run's progress, failures and Slurm job", run=True)
    importing = verb("import", "make a run folder of measurements made elsewhere, or merge runs")
    importing.add_argument(
        "paths", nargs="+", metavar="PATH", help="run folders, tables, logs, or HELM's runs and files"
    )
    importing.add_argument("--out", required=True, metavar="RUN")
    importing.add_argument(
        "--kind", choices=("idealized", "denoised"), help="by default idealized; HELM's runs denoised"
    )
    importing.add_argument("--device", metavar="NAME", help="the GPU, for prices and peaks")
    importing.add_argument("--scale", action=_Pairs, const="", metavar="[TARGET=]FACTOR", help="multiply runtimes")
    importing.add_argument("--gpus", action=_Pairs, const="", metavar="[TARGET=]COUNT", help="how many to charge for")
    importing.add_argument("--arch", action=_Pairs, const="", metavar="[TARGET=]CONFIG", help=_ARCH)
    _add_columns(importing)

    fit = verb("fit", "fit a run's trials again, and show its cost models", run=True)
    fit.add_argument("--method", choices=("default", "helm"), default="default")
    predict = verb("predict", "runtime and cost of a request or a workload")
    predict.add_argument("run_dir", nargs="+", metavar="RUN", help="one run folder or several")
    _add_target(predict)
    _add_request(predict)

    estimate = verb("estimate", "the same for an architecture that was not measured")
    _add_from(estimate, "the run to calibrate on")
    estimate.add_argument("--arch", required=True, metavar="CONFIG", help=_ARCH)
    estimate.add_argument("--tp", type=_whole_numbers, nargs="+", action=_Joined, default=1, metavar="N")
    estimate.add_argument("--pp", type=int, default=1, metavar="N")
    estimate.add_argument("--dtype", help="by default that of the run")
    estimate.add_argument("--backend", help="which of the run's backends to calibrate on")
    estimate.add_argument(
        "--cuda-graphs", action=argparse.BooleanOptionalAction, help="calibrate on its replayed, or its eager, targets"
    )
    _add_request(estimate)

    compare = verb("compare", "what changed from baseline runs to a new one, and whether it is more than noise")
    compare.add_argument("base", nargs="+", metavar="BASE", help="a baseline run; several show the drift between runs")
    compare.add_argument("new", nargs="?", metavar="NEW", help="the run to judge; without it, BASE's variants")
    compare.add_argument(
        "--fail-above", type=float, metavar="PERCENT", help="exit 1 on a larger slow-down, or a lost cell or target"
    )

    _add_target(verb("utilization", "the share of its GPU's peaks that each target reaches", run=True))
    hardware = verb("hardware", "lower bounds on the hardware behind an endpoint", run=True)
    _add_target(hardware)
    hardware.add_argument("--arch", metavar="CONFIG", help=_ARCH)
    hardware.add_argument("--idealized", metavar="RUN", help="a run on dedicated hardware to compare with")

    tradeoff = verb("tradeoff", "a HELM suite's scores against runtime, dollars or energy")
    tradeoff.add_argument("suite", metavar="SUITE", help="a folder of HELM runs")
    _add_from(tradeoff, "the run with the cost models")
    _add_scores(tradeoff)
    tradeoff.add_argument("--against", choices=("runtime", "dollars", "energy"), default="runtime")
    tradeoff.add_argument("--group", metavar="NAME", help="one of HELM's groups; by default all")
    tradeoff.add_argument("--split", metavar="NAME", help="by default the group's main one, or test")
    tradeoff.add_argument("--perturbation", metavar="NAME", help="such as robustness or fairness")
    tradeoff.add_argument("--lower-is-better", action="store_true", default=None, help="where no schema says so")
    _add_prices(tradeoff)

    export = verb("export", "write a run for HELM, or for a spreadsheet", run=True)
    export.add_argument("--to", required=True, choices=("helm", "csv"))
    export.add_argument("--out", required=True, metavar="DIR")

    report = verb("report", "one self-contained HTML file about one run or several")
    report.add_argument("run_dirs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="FILE", help="by default report.html in the first run")
    report.add_argument(
        "--baseline", action="append", metavar="RUN", help="a run to compare the first one with; may be repeated"
    )
    report.add_argument("--suite", metavar="SUITE", help="a folder of HELM runs, for accuracy against efficiency")
    _add_scores(report)
    _add_prices(report)
    return parser, dict(subparsers.choices)


def parse(argv: list[str]) -> tuple[str, dict[str, Any]]:
    parser, verbs = _build()
    first = argv[0] if argv else "run"
    if first in ("-h", "--help"):
        parser.parse_args(["--help"])
    if first == "--version":
        return "version", {}
    if first in ("-sc", "--shell-completion"):
        from helmeff_ray.cli.completion import completion

        return "completion", {"text": completion(" ".join(argv[1:]), verbs)}
    if first not in verbs and "=" not in first and first[:1] not in "-+~":
        raise InputError(f"Unknown verb {first!r}. {suggest(first, verbs)} A sweep is named as +sweep=NAME.")
    name, rest = (first, argv[1:]) if first in verbs else ("run", argv)
    # Hydra's users put --info before their words too, where argparse would take the first for its value.
    rest = [
        f"{word}=all" if word == "--info" and "=" in following else word
        for word, following in zip(rest, [*rest[1:], ""], strict=False)
    ]
    options = vars(verbs[name].parse_intermixed_args(rest))
    if name == "compare" and len(options["base"]) > 1:
        options["new"] = options["base"].pop()
    return name, options
