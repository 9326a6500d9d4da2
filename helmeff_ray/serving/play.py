"""TRANSITIONAL"""

from helmeff_ray.serving.replay import serve as serve
