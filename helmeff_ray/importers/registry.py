"""The formats that `import` reads. A new one is a module with an `Importer`, and a line in `IMPORTERS`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from helmeff_ray.errors import InputError
from helmeff_ray.importers import exported, megatron_log
from helmeff_ray.importers import helm_files as helm
from helmeff_ray.importers.imported import Importer
from helmeff_ray.importers.run_table import MODELS_FILE
from helmeff_ray.importers.tools import (
    aiperf,
    genai_bench,
    guidellm,
    inference_perf,
    llmperf,
    llmservingsim,
    sglang,
    trial_table,
    vllm_bench,
)
from helmeff_ray.importers.tools.results import first_record, unzipped_name

# The first that recognizes a path reads it.
IMPORTERS = [
    helm.SYNTHETIC_RUNS,
    sglang.IMPORTER,
    vllm_bench.SERVE,
    vllm_bench.LATENCY,
    guidellm.IMPORTER,
    aiperf.RECORDS,
    aiperf.SUMMARY,
    llmperf.RESPONSES,
    llmperf.SUMMARY,
    llmservingsim.IMPORTER,
    inference_perf.REQUESTS,
    inference_perf.STAGE,
    inference_perf.SUMMARY,
    genai_bench.IMPORTER,
    helm.RUNTIME_FILE,
    megatron_log.IMPORTER,
    exported.IMPORTER,
    trial_table.IMPORTER,
]
# A tool may write several files about one test. Given one of them, each of these names the one that is read.
_MAIN_FILES = (
    exported.trials_beside,
    aiperf.records_of,
    guidellm.report_beside,
    inference_perf.requests_beside,
    llmperf.responses_beside,
    llmservingsim.requests_beside,
    vllm_bench.result_beside,
)

_HEAD_BYTES = 8192
_HIDDEN_OR_BACKUP = re.compile(r"^[.#]|(~|\.bak|\.orig)$")
# They lie beside HELM's runtime files and beside an exported table, and hold no trials.
_NOT_MEASUREMENTS = ("training_efficiency.json", MODELS_FILE)


def sources_of(paths: Sequence[Path]) -> dict[Path, Importer]:
    """The files to read, without those that a tool wrote beside its results."""
    sources = {source: importer for path in paths for source, importer in _sources_in(path)}
    patterns = {(source.parent, pattern) for source, importer in sources.items() for pattern in importer.companions}
    kept = {
        source: importer
        for source, importer in sources.items()
        if not any(
            source.parent == folder and Path(unzipped_name(source)).match(pattern) for folder, pattern in patterns
        )
    }
    return kept or sources


def _sources_in(path: Path) -> Iterator[tuple[Path, Importer]]:
    """The path itself, or the files of a folder that no importer takes whole; each with its importer."""
    main = next(filter(None, (main_file(path, _head(path)) for main_file in _MAIN_FILES)), path)
    if importer := _importer_for(main):
        yield main, importer
        # Other tests may have been saved into AIPerf's folder of artifacts.
        files = list(filter(_is_result, _entries(path))) if path.is_dir() and aiperf.records_of(path, b"") else []
    else:
        files = _files_in(main)
    for file in files:
        yield from _sources_in(file)


def _importer_for(path: Path) -> Importer | None:
    head, record = _head(path), first_record(path)
    for importer in IMPORTERS:
        if (importer.matches and importer.matches(record)) or (importer.recognizes and importer.recognizes(path, head)):
            return importer
    return None


def _head(path: Path) -> bytes:
    if path.is_dir():
        return b""
    try:
        with path.open("rb") as file:
            # Without its zeros, UTF-16 shows the same key words as UTF-8.
            return file.read(_HEAD_BYTES).replace(b"\0", b"")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _entries(folder: Path) -> list[Path]:
    """List a folder without its hidden files and editors' backups."""
    return [path for path in sorted(folder.iterdir()) if not _HIDDEN_OR_BACKUP.search(path.name)]


def _is_result(path: Path) -> bool:
    """Whether a benchmarking tool wrote it, whatever it is named now."""
    is_json = path.is_file() and (path.suffix == ".gz" or re.match(rb"\W*\{", _head(path)))
    record = first_record(path) if is_json else {}
    return any(importer.matches and importer.matches(record) for importer in IMPORTERS)


def _files_in(folder: Path) -> list[Path]:
    """List a folder's files, and its subfolders of a tool's results, since some tools make one for each test."""
    suffixes = {suffix for importer in IMPORTERS for suffix in importer.suffixes}
    files = [
        file
        for file in _entries(folder)
        if (file.suffix.lower() in suffixes or _is_result(file)) and file.name not in _NOT_MEASUREMENTS
    ]
    files += [path for path in _entries(folder) if path.is_dir() and any(map(_is_result, _entries(path)))]
    if not files:
        raise InputError(f"{folder} holds no log, table or HELM run.")
    return files
