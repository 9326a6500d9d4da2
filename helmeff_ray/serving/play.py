"""Traffic on a simulated server, as its clients would see it."""

import math
from dataclasses import dataclass

import numpy as np

from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.serving.scheduler import Scheduler, Usage
from helmeff_ray.serving.server import Delay, Server
from helmeff_ray.serving.stage_summary import GOLDEN, Requests
from helmeff_ray.sweep.traffic import Traffic


@dataclass(frozen=True)
class Served:
    """What the replicas did, before any delay outside them. A request too long for the server has no times."""

    traffic: Traffic
    arrival_s: Floats
    first_token_at: Floats
    ended_at: Floats
    first_company: Floats
    last_company: Floats
    usages: list[Usage]

    def as_seen(self, delay: Delay) -> Requests:
        prompts = self.traffic.prompt_tokens.astype(float)
        first_s = self.first_token_at - self.arrival_s
        shares = (np.arange(1, len(prompts) + 1) * GOLDEN) % 1
        # Its median is 0, and it takes away no more than half of a wait.
        scatter_s = np.maximum(-delay.scatter_s * np.log(2 * shares), -first_s / 2)
        lag_s = delay.request_s + delay.prompt_token_s * prompts + scatter_s
        first_token_s = first_s + lag_s + delay.sequence_s * self.first_company
        runtime_s = self.ended_at - self.arrival_s + lag_s + delay.sequence_s * self.last_company
        outputs = self.traffic.output_tokens.astype(float)
        runtime_s = np.where(outputs > 1, np.maximum(runtime_s, first_token_s), first_token_s)
        ok = ~np.isnan(runtime_s)
        return Requests(self.arrival_s, prompts, outputs, first_token_s, runtime_s, ok, np.zeros(len(ok), bool))


def serve(
    server: Server, traffic: Traffic, concurrency: int | None = None, replicas: int = 1, until_s: float = math.inf
) -> Served:
    """Requests are dealt to the replicas in turn. With `concurrency` so are the users, who stop at `until_s`.

    A request that no user got to has no arrival time.
    """
    # A request for no output still takes the step that reads its prompt.
    prompts = np.maximum(traffic.prompt_tokens, 1).astype(np.int64)
    outputs = np.maximum(traffic.output_tokens, 1).astype(np.int64)
    fitting = np.flatnonzero(prompts + outputs <= server.longest_request)
    arrival_s = np.zeros(len(traffic)) if concurrency or traffic.arrival_s is None else traffic.arrival_s.astype(float)
    times = np.full((4, len(traffic)), np.nan)
    pause_s = server.delay.request_s + server.delay.prompt_token_s * float(prompts.mean())
    usages = []
    for replica in range(min(replicas, concurrency or replicas, len(fitting))):
        if concurrency:
            own = fitting[np.arange(len(fitting)) % concurrency % replicas == replica]
            arrivals = [0.0] * min(len(range(replica, concurrency, replicas)), len(own))
        else:
            own = fitting[replica::replicas]
            arrivals = arrival_s[own].tolist()
        lengths = (prompts[own].tolist(), outputs[own].tolist())
        one = Scheduler(server.step, server.bounds, arrivals, *lengths, pause_s, until_s)
        one.run()
        arrival_s[own] = one.arrival_s + [math.nan] * (len(own) - len(one.arrival_s))
        times[:, own] = one.first_token_at, one.ended_at, one.first_company, one.last_company
        usages.append(one.usage)
    return Served(traffic, arrival_s, times[0], times[1], times[2], times[3], usages)
