"""TRANSITIONAL"""

from helmeff_ray.serving.stage_checks import unexplained_failures as unexplained_failures
