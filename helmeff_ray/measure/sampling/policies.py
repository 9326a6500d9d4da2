"""The policy that a config names."""

from helmeff_ray.backends.graphs.shapes import records_chains
from helmeff_ray.config.schema import Config
from helmeff_ray.measure.sampling.fixed import Fixed
from helmeff_ray.measure.sampling.rounds import Policy
from helmeff_ray.targets.history import History
from helmeff_ray.targets.target import Target


def policy_for(target: Target, config: Config, history: History) -> Policy:
    if config.sampling.policy == "fixed":
        return Fixed(target, config, history)
    # Imported only now: SciPy takes a second.
    from helmeff_ray.measure.sampling.adaptive import Adaptive
    from helmeff_ray.measure.sampling.adaptive_endpoint import AdaptiveEndpoint

    return (AdaptiveEndpoint if target.kind == "denoised" else Adaptive)(target, config, history)


def recorded_steps(target: Target, config: Config) -> int:
    """How many CUDA graphs a fresh run of this target records on a GPU. For adaptive sampling it is an estimate."""
    if target.skip_reason or not target.cells or not records_chains(target):
        return 0
    if config.sampling.policy == "fixed":
        return Fixed(target, config, History()).steps_to_record()
    from helmeff_ray.measure.sampling.adaptive import Adaptive

    return Adaptive(target, config, History()).steps_to_record()
