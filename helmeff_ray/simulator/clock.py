"""The one clock, under which requests arrive, are routed and end on every replica.

These invariants hold for any workload and router, and tests/simulator/test_invariants.py checks them by name.

Conservation: every request that arrives ends exactly once, and then its replica's KV cache holds none of it.
Causality: the clock never goes back, and no request's times depend on a request that arrives after it has ended.
Capacity: no step passes max_num_batched_tokens, max_num_seqs or the KV cache.
Work conservation: a replica is idle only while it has no request.
Determinism: the same requests give the same times.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence

from helmeff_ray.simulator.replica import Replica
from helmeff_ray.simulator.routers import Router
from helmeff_ray.simulator.scheduler import Request


class OpenLoop:
    """Requests arrive at their own times, whatever the server does."""

    def __init__(self, requests: Iterable[Request]) -> None:
        # In the order of arrival.
        self.due = deque(requests)

    def ended(self, requests: Sequence[Request]) -> None:
        """An end brings no further request."""


class ClosedLoop(OpenLoop):
    """Each user sends a request `pause_s` after the last one has ended, and none from `until_s` on."""

    def __init__(self, requests: Sequence[Request], users: int, groups: int, pause_s: float, until_s: float) -> None:
        """The users of a group draw on one list, so that equal replicas get equal shares of the workload."""
        self._unsent = [deque[Request]() for _ in range(groups)]
        for request, user in zip(requests, itertools.cycle(range(users))):
            self._unsent[user % groups].append(request)
        self._pause_s, self._until_s = pause_s, until_s
        super().__init__([])
        for user in range(min(users, len(requests))):
            self._send(user, 0.0)

    def _send(self, user: int, at_s: float) -> None:
        if unsent := self._unsent[user % len(self._unsent)]:
            request = unsent.popleft()
            request.user, request.arrival_s = user, at_s
            self.due.append(request)

    def ended(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.user is not None and (at_s := request.ended_at + self._pause_s) < self._until_s:
                self._send(request.user, at_s)


def run(clients: OpenLoop, router: Router, replicas: Sequence[Replica]) -> None:
    """Until every request has ended. An arrival goes before a replica's event of the same moment."""
    due = clients.due
    # An arrival can move a replica's event forward. The earlier entry then stays here, and is passed over.
    events = [(math.inf, -1)]
    while due or len(events) > 1:
        if due and due[0].arrival_s <= events[0][0]:
            request = due.popleft()
            replica = replicas[number := router.route(request, replicas)]
            before_s = replica.next_event_s
            replica.take(request)
            if replica.next_event_s == before_s:
                continue
        else:
            now, number = heapq.heappop(events)
            if now != (replica := replicas[number]).next_event_s:
                continue
        # That replica goes on by itself until something else is due.
        now, others_s = replica.next_event_s, events[0][0]
        while now <= others_s and now < (arrival_s := due[0].arrival_s if due else math.inf):
            if ended := replica.advance(arrival_s if arrival_s < others_s else others_s):
                clients.ended(ended)
            now = replica.next_event_s
        if now < math.inf:
            heapq.heappush(events, (now, number))
