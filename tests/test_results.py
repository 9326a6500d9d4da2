"""A verb's result holds its warnings, and a message names options as its reader would write them."""

import logging

import pyarrow as pa
import pytest

from helmeff_ray import InputError
from helmeff_ray.api.results import for_python, verb, warn, warn_once
from helmeff_ray.arguments import Caller, called_by, column_flag, flag
from helmeff_ray.errors import describe


@verb
def inner():
    warn_once([("a", "slow"), ("b", "slow."), ("c", None)])
    return pa.table({"x": [1]})


@verb
def outer(pass_on):
    warn("First.", "First.")
    for result in (inner(), inner()):
        assert result.warnings == ["a, b: slow."]
        table = result.passed_on() if pass_on else result.table
    return table


@pytest.mark.parametrize(("pass_on", "expected"), [(True, ["First.", "a, b: slow."]), (False, ["First."])])
def test_each_warning_is_returned_and_logged_once(caplog, pass_on, expected):
    assert outer(pass_on).warnings == expected == caplog.messages


def test_a_silenced_log_loses_no_warning_of_the_result(caplog):
    caplog.set_level(logging.ERROR, "helmeff_ray")
    assert inner().warnings == ["a, b: slow."] and not caplog.messages


def test_only_the_options_of_a_message_change_with_its_reader():
    @verb
    def refuse(token_s=None, cuda_graphs=None, from_runs=None):
        names = [flag(name) for name in ("--token-s", "--no-cuda-graphs", "--from", "--device")]
        raise InputError(" ".join([*names, column_flag("rate", "per s"), "in the file --token-s"]))

    with pytest.raises(InputError) as refusal:
        for_python(refuse)()
    in_python = str(refusal.value)
    assert in_python == 'token_s cuda_graphs=False from_runs --device columns={"rate": "per s"} in the file --token-s'
    with pytest.raises(InputError) as refusal:
        refuse()
    assert (
        str(refusal.value) == "--token-s --no-cuda-graphs --from --device --column rate='per s' in the file --token-s"
    )
    with called_by(Caller(columns_key="load.columns")):
        assert column_flag("rate") == "load.columns.rate="


def test_a_long_traceback_from_another_process_keeps_its_cause():
    text = describe(
        RuntimeError("in a worker " + ' File "engine.py", line 1, in step\n' * 50 + "ValueError: no memory")
    )
    assert len(text) == 600 and text.startswith("RuntimeError: in a worker") and text.endswith("ValueError: no memory")
