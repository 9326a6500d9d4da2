"""Writes conf/sizes.json."""

import json

from helmeff_ray.backends.sizing import SHIPPED_SIZES, dissected
from helmeff_ray.targets.assets import hub
from helmeff_ray.targets.assets.cache import fingerprint
from helmeff_ray.targets.catalog import open_models

lines = []
for name, entry in open_models().items():
    fields = entry.get("architecture") or hub.model_config(entry["id"])
    lines.append(f"{json.dumps(name)}: {json.dumps({'config': fingerprint(fields), 'anatomy': dissected(fields)})}")
SHIPPED_SIZES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
