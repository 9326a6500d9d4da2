from helmeff_ray.backends.vllm.backend import VllmBackend


class OwnVllm(VllmBackend):
    """A user's subclass."""
