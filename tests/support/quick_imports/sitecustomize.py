"""Every process that a test starts finds this. Garbage collection would take a sixth of an engine's import time."""

import gc

gc.set_threshold(50_000)
