"""Settings that keep a Ray of our own from contacting anything."""

import os
import site
from pathlib import Path

from helmeff_ray.measure.devices import ENGINES_ON_LOOPBACK

# Rows are small. Ray's default would claim 30% of the machine's memory.
OBJECT_STORE_BYTES = 128 * 2**20

# Ray would also give its workers a niceness of 15, and any other process on the node would then delay a timing.
_ALWAYS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
LOOPBACK_ONLY = (
    _ALWAYS
    | {
        # Despite its name, this is what keeps Ray's listeners on loopback and stops it probing a public address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    | ENGINES_ON_LOOPBACK
)
SEVERAL_NODES = _ALWAYS | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}


def quiet_home(folder: Path) -> dict[str, str]:
    """The environment that makes `folder` Ray's home, while the user's packages and caches stay in reach.

    Unless this file is in its home, Ray's head asks cloud metadata addresses where it runs. There is no flag.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }
