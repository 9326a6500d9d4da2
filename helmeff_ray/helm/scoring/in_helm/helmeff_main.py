# mypy: disable-error-code="import-not-found"
"""Run by HELM's Python. It lists run entries, or has `helm-run` fetch or score them, as the driver's task says."""

import os
import socket
import sys
import traceback
from typing import Any

from helmeff_link import link

# HELM and NLTK download with no time limit, and some nodes drop packets to the outside in silence.
_SOCKET_TIMEOUT_S = 60
_MODEL_ARGUMENTS = ("model=", "model_deployment=")
# What HELM raises for a name or an argument that it does not know. Anything else may pass, as a failed download does.
_MISTAKES = (ValueError, TypeError, KeyError, AssertionError)


def _as_text(entry: Any) -> str:
    """Write an entry without its model, and with the groups that a file gives it."""
    name, _, arguments = entry.description.partition(":")
    kept = [one for one in arguments.split(",") if one and not one.startswith(_MODEL_ARGUMENTS)]
    groups = f" groups={','.join(entry.groups)}" if entry.groups else ""
    return f"{name}:{','.join(kept)}".rstrip(":") + groups


def _as_entry(text: str) -> Any:
    from helm.benchmark.presentation.run_entry import RunEntry

    description, _, groups = text.partition(" groups=")
    return RunEntry(description, groups=groups.split(",") if groups else None)


def _asking_for_a_letter(run_spec: Any) -> Any:
    from helm.benchmark.adaptation.adapter_spec import ADAPT_MULTIPLE_CHOICE_JOINT
    from helm.benchmark.run_expander import OutputFormatInstructions

    is_choice = run_spec.adapter_spec.method == ADAPT_MULTIPLE_CHOICE_JOINT
    return OutputFormatInstructions("mcqa").expand(run_spec)[0] if is_choice else run_spec


def _listed() -> list[str]:
    from helm.benchmark.presentation.run_entry import RunEntry, read_run_entries

    entries, most = [RunEntry(description) for description in link.task["entries"]], link.task.get("priority")
    for file in link.task.get("files", ()):
        try:
            entries += [one for one in read_run_entries([file]).entries if most is None or (one.priority or 0) <= most]
        except Exception as error:  # HELM's parser and validator raise many types.
            link.tell("unreadable", file=file, words=" ".join(str(error).split()))
    return list(dict.fromkeys(map(_as_text, entries)))


def main() -> None:
    socket.setdefaulttimeout(_SOCKET_TIMEOUT_S)
    import helm.benchmark.run
    import helmeff_model
    import helmeff_runner

    task, to_run_specs = link.task, helm.benchmark.run.run_entries_to_run_specs
    entries = _listed() if task["mode"] == "list" else task["entries"]

    def each_entry_apart(run_entries: Any, **options: Any) -> list[Any]:
        """Each entry runs separately, so that one which fails does not stop the others."""
        run_specs = []
        for text in entries:
            try:
                own = to_run_specs([_as_entry(text)], **options)
                if task.get("notes", {}).get("format_instructions") and "output_format_instructions=" not in text:
                    own = list(map(_asking_for_a_letter, own))
            except Exception as error:
                traceback.print_exc()
                is_mistake = isinstance(error, _MISTAKES) or type(error) is Exception
                words, is_data = helmeff_runner.own_words(error), isinstance(error, OSError)
                link.tell("failed", entry=text, words=words, mistake=is_mistake and not is_data, data=is_data)
                continue
            link.tell("listed", entry=text, runs=[run_spec.name for run_spec in own])
            helmeff_runner.origins |= {run_spec.name: (text, len(own)) for run_spec in own}
            run_specs += own
        return [] if task["mode"] == "list" else run_specs

    helm.benchmark.run.run_entries_to_run_specs = each_entry_apart
    helmeff_model.register(task["model"], task.get("tokenizer"), task.get("context_tokens"))
    sys.argv = ["helm-run", *task["flags"], "--runner-class-name", "helmeff_runner.ReportingRunner"]
    helm.benchmark.run.main()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        traceback.print_exc()
        link.tell("crashed", words=f"{type(error).__name__}: {' '.join(str(error).split())}")
    else:
        link.tell("ended")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Python would wait for the thread that reads from the driver to let go of its pipe.
