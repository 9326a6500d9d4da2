"""The entry point."""

import contextlib
import io
import logging
import os
import sys

from helmeff_ray.cli.parser import parse
from helmeff_ray.errors import RESUMABLE, InputError, Stopped
from helmeff_ray.masking import masked

BAD_INPUT = 2


class _ToStderr(logging.Handler):
    """Looks the stream up each time, because the progress display replaces it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        _say(f"{'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")


def _say(text: str) -> None:
    # Error texts come from engines and servers; they must not be able to steer the terminal.
    printable = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in masked(text))
    with contextlib.suppress(OSError):  # A closed terminal or a full log must not hide the exit code.
        print(printable, file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    log, handler = logging.getLogger("helmeff_ray"), _ToStderr()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII terminal has no ±.
    verb = None
    try:
        verb, options = parse(sys.argv[1:] if argv is None else argv)
        if verb == "run":
            # Arrow's own allocator keeps what it has freed, which a long sweep cannot afford.
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        from helmeff_ray.cli.commands import execute

        return execute(verb, options)
    except InputError as error:
        _say(f"error: {error}")
        return BAD_INPUT
    except Stopped as stop:
        _say(str(stop))
        return RESUMABLE
    except KeyboardInterrupt:
        _say("Stopped.")
        return RESUMABLE if verb == "run" else 130
    except BrokenPipeError:  # As in `helmeff ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
