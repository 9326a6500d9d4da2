from dataclasses import dataclass

from helmeff_ray.targets.measurement import Measurement


@dataclass(frozen=True)
class Attempt:
    """One request to an endpoint: its measurement, and what its answer means for the next."""

    measured: Measurement
    retry_after_s: float | None = None
    # How later requests will differ, where this one was rejected for something that we can change.
    adapted: str | None = None
    # The least output cap that the server takes, where this request's was below it.
    least_output_tokens: int | None = None
    unknown_model: bool = False
