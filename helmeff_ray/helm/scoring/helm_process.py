"""HELM, in its own environment, as a child process that takes one task and tells what happens."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from helmeff_ray.config.score import Score
from helmeff_ray.errors import InputError
from helmeff_ray.helm.own_suite import SUITE
from helmeff_ray.masking import masked
from helmeff_ray.network import no_proxy_variables
from helmeff_ray.resources import shipped
from helmeff_ray.targets.assets.cache import cache_folder

Event = dict[str, Any]

_MAIN = Path(__file__).with_name("in_helm") / "helmeff_main.py"
# Where `make helm` puts it.
_ENVIRONMENT = ".venv-helm"
_TESTED_VERSION = "0.5.16"
_ASK_VERSION = "import importlib.metadata as m; print(m.version('crfm-helm'))"
_VERSION_TIMEOUT_S = 60
# A child of HELM may hold its log open after it has ended.
_LAST_LINES_S = 5
_LONGEST_LINE = 2**28
_LONGEST_WORDS = 400
_ADVICE = f"Run `make helm`, or name a Python that has crfm-helm=={_TESTED_VERSION} in score.helm_python"


class HelmMissing(InputError):
    pass


class HelmCrashed(Exception):
    pass


@dataclass(frozen=True)
class Helm:
    python: Path
    version: str
    # The scenarios' data, laid out as in HELM's own benchmark_output.
    data_dir: Path

    @property
    def caveat(self) -> str | None:
        return None if self.version == _TESTED_VERSION else f"this is {self.version}; only {_TESTED_VERSION} is tested"


def data_dir_of(score: Score) -> Path:
    return Path(score.data_dir).expanduser().absolute() if score.data_dir else cache_folder() / "helm"


def find_helm(score: Score) -> Helm:
    python = _python(score.helm_python)
    try:
        asked = subprocess.run([python, "-c", _ASK_VERSION], capture_output=True, text=True, timeout=_VERSION_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = getattr(error, "strerror", None) or "it does not answer"
        raise HelmMissing(f"HELM is not installed: cannot run {python} ({reason}). {_ADVICE}.") from error
    if asked.returncode or not asked.stdout.strip():
        words = shortened(asked.stderr.strip().rpartition("\n")[2].rpartition("Error: ")[2]) or "it is no Python"
        raise HelmMissing(f"HELM is not installed for {python} ({words}). {_ADVICE}.")
    return Helm(python, asked.stdout.split()[-1], data_dir_of(score))


def _python(named: str | None) -> Path:
    """Links are not followed, since a virtual environment's Python is one."""
    if named is None:
        built = [folder / _ENVIRONMENT / "bin/python" for folder in (shipped("conf").parent, Path.cwd())]
        return next((python for python in built if python.exists()), Path(sys.executable))
    path = Path(named).expanduser()
    if path.is_dir():
        return path.absolute() / "bin/python"
    return Path(shutil.which(path) or path).absolute()


def shortened(words: str) -> str:
    words = masked(words)  # First, so that no secret is cut in two.
    return words if len(words) <= _LONGEST_WORDS else words[: _LONGEST_WORDS - 1] + "…"


class HelmProcess:
    def __init__(self, process: asyncio.subprocess.Process, log: Path, logging: asyncio.Task[None]) -> None:
        assert process.stdin is not None and process.stdout is not None
        self._process, self._in, self._out, self._log = process, process.stdin, process.stdout, log
        self._logging = logging

    def send(self, message: Event) -> None:
        if not self._in.is_closing():
            self._in.write(json.dumps(message).encode() + b"\n")

    async def events(self) -> AsyncIterator[Event]:
        """Yields events until its task ends. Raises HelmCrashed."""
        async for line in self._out:
            try:
                event = json.loads(line)
            except ValueError:
                continue  # What its interpreter printed on starting, or a line that its death cut short.
            if event["event"] == "crashed":
                raise HelmCrashed(shortened(event["words"]))
            if event["event"] == "ended":
                return
            yield event
        code = await self._process.wait()
        if code < 0:
            raise HelmCrashed(f"it was ended by {signal.Signals(-code).name}")
        await asyncio.wait([self._logging], timeout=_LAST_LINES_S)
        raise HelmCrashed(shortened(self._log.read_text(errors="replace").strip().rpartition("\n")[2]))


async def _keep_log(output: asyncio.StreamReader, log: Path, mask: Callable[[str], str]) -> None:
    async for line in output:  # Whole lines, so that no secret is cut in two.
        with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
            file.write(mask(line.decode(errors="replace")))


@contextlib.asynccontextmanager
async def started(
    helm: Helm,
    score: Score,
    task: Event,
    folder: Path,
    hidden: Collection[str] = (),
    mask: Callable[[str], str] = masked,
) -> AsyncIterator[HelmProcess]:
    """It works and logs in `folder`, and does not get the environment variables in `hidden`."""
    model = task.get("model", f"{SUITE}/target")
    flags = {
        "--suite": SUITE,
        "--models-to-run": model,
        "--output-path": helm.data_dir,
        "--local-path": folder / "prod_env",
        "--max-eval-instances": score.max_instances,
        "--num-threads": score.concurrency,
    }
    # The driver keeps the replies itself. HELM's cache is SQLite, which is not safe on a shared file system.
    words = [str(word) for pair in flags.items() for word in pair] + ["--disable-cache"]
    nltk_data, log = helm.data_dir / "nltk_data", folder / "helm.log"
    try:
        for needed in (folder, nltk_data):
            needed.mkdir(parents=True, exist_ok=True)
        log.touch()
    except OSError as error:
        raise InputError(f"Cannot make {error.filename}: {error.strerror}.") from error
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    variables["NLTK_DATA"] = os.pathsep.join(filter(None, [str(nltk_data), variables.get("NLTK_DATA")]))
    # The GPUs are the servers'.
    variables |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= no_proxy_variables()
    process = await asyncio.create_subprocess_exec(
        helm.python,
        _MAIN,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=folder,
        env=variables,
        limit=_LONGEST_LINE,
        start_new_session=True,  # Ctrl-C is for the driver to handle.
    )
    assert process.stderr is not None
    logging = asyncio.create_task(_keep_log(process.stderr, log, mask))
    try:
        child = HelmProcess(process, log, logging)
        child.send(task | {"model": model, "flags": words})
        yield child
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await asyncio.wait([logging], timeout=_LAST_LINES_S)
        logging.cancel()
        await asyncio.wait([logging])
        await process.communicate()


def events_of(helm: Helm, score: Score, task: Event) -> list[Event]:
    """The events of a task that sends no request to a target."""

    async def collect(folder: Path) -> list[Event]:
        async with started(helm, score, task, folder) as child:
            return [event async for event in child.events()]

    with tempfile.TemporaryDirectory(prefix="helmeff-helm-") as folder, ThreadPoolExecutor(1) as thread:
        try:
            # On a thread of its own, because the caller's may already run an event loop.
            return thread.submit(asyncio.run, collect(Path(folder))).result()
        except HelmCrashed as error:
            raise InputError(f"HELM failed: {error}") from error
