"""For a report: what another verb would have said in the terminal, so that the page can say it."""

import contextlib
import logging
from collections.abc import Iterator

from helmeff_ray.verbs import tables


@contextlib.contextmanager
def kept_warnings(also_logged: bool) -> Iterator[list[str]]:
    """The sentences of `warn_once`. A sweep has printed them already when it writes its report."""
    sentences: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        sentences.append(record.getMessage())
        return also_logged

    level = tables.log.level
    # A caller who has silenced the log still gets a page with its caveats.
    also_logged = also_logged and tables.log.isEnabledFor(logging.WARNING)
    tables.log.setLevel(logging.WARNING)
    tables.log.addFilter(keep)
    try:
        yield sentences
    finally:
        tables.log.removeFilter(keep)
        tables.log.setLevel(level)
