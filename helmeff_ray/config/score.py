"""The keys of `+sweep=score`."""

from helmeff_ray.config.fields import Section


class Score(Section):
    pass
