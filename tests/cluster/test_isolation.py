"""The embedded cluster contacts nothing and listens on loopback, with none of its switches set beforehand."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys

import pytest

from helmeff_ray.targets.assets import hub
from tests.conftest import lacks_namespaces
from tests.support.commands import HELMEFF, assert_each_trial_once, rows
from tests.support.engines import vllm_cpu_environment

pytestmark = pytest.mark.cluster

# An address of the namespace's own, so that a library that looks for "this machine's IP" finds one.
OWN_ADDRESS = "198.51.100.7"
SET_UP = f"""ip link set lo up && ip link add own type bridge && ip link set own up &&
    ip addr add {OWN_ADDRESS}/24 dev own && exec "$@" """
SWITCHES = ("RAY_", "VLLM_", "GLOO_", "NCCL_", "HF_HUB_OFFLINE", "DO_NOT_TRACK")


def traced(command, folder, variables=None):
    """Run in a network namespace that leads nowhere; return every call that names a non-loopback address."""
    if reason := lacks_namespaces() or (None if shutil.which("strace") else "strace is not installed"):
        pytest.skip(reason)
    env = {name: value for name, value in os.environ.items() if not name.startswith(SWITCHES)} | (variables or {})
    strace = ["strace", "-ff", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg,bind,listen"]
    prefix = ["unshare", "--net", "sh", "-c", SET_UP, "-", *strace, "-o", folder / "trace"]
    result = subprocess.run([*prefix, *command], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outside = []
    for file in folder.glob("trace.*"):
        bound = {}
        for line in file.read_text(errors="replace").splitlines():
            call, descriptor = re.match(r"(\w*)\(?(\d*)", line).groups()
            found = re.search(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', line)
            address = ipaddress.ip_address(found[1] or found[2]) if found else None
            local = address is None or (getattr(address, "ipv4_mapped", None) or address).is_loopback
            if call == "bind":  # Binding alone is how libraries find a free port.
                bound[descriptor] = None if local else line
            elif call == "listen":
                outside.append(bound.pop(descriptor, None))
            elif not local or "htons(53)" in line:
                outside.append(line)
    return list(filter(None, outside))


def test_the_trace_sees_a_wide_listener_and_a_contact(tmp_path):
    script = f"import socket as s; w = s.create_server(('', 9000)); s.create_connection(('{OWN_ADDRESS}', 9000))"
    assert len(traced([sys.executable, "-c", script], tmp_path)) == 2


def test_the_quick_sweep_stays_on_loopback(tmp_path):
    hub.model_folder("distilbert/distilgpt2", "weights")
    assert traced([*HELMEFF, "+sweep=quick", "sampling.repeats=2", f"run_dir={tmp_path}/run"], tmp_path) == []
    assert_each_trial_once(tmp_path / "run", 18)


@pytest.mark.vllm
@pytest.mark.megatron
@pytest.mark.extended
def test_the_quick_sweep_through_vllm_and_megatron_stays_on_loopback(tmp_path):
    hub.model_folder("distilbert/distilgpt2", "weights")
    words = ["model.distilgpt2.backend=vllm", "sampling.repeats=2", f"run_dir={tmp_path}/run"]
    ranks = ["model.two.id=distilbert/distilgpt2", "model.two.backend=megatron", "model.two.tp=2"]
    variables = {name: value for name, value in vllm_cpu_environment().items() if "USAGE" not in name}
    assert traced([*HELMEFF, "+sweep=quick", *words, *ranks], tmp_path, variables) == []
    assert_each_trial_once(tmp_path / "run", 36)
    assert all(("test-only" in (row["caveat"] or "")) == (row["backend"] == "vllm") for row in rows(tmp_path / "run"))
