"""The pipes to the driver: lines of JSON on the standard input and output. It imports nothing of helmeff_ray."""

import itertools
import json
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any


class Link:
    """Make it first. Whatever is printed after that goes to the standard error, which is the log."""

    def __init__(self) -> None:
        self._out, self._in = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A scenario that prompts for input must not eat a reply.
        self._writing, self._numbers = threading.Lock(), itertools.count()
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self.task: dict[str, Any] = json.loads(self._in.readline())
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._in:
            reply = json.loads(line)
            self._waiting.pop(reply["number"]).set_result(reply)
        sys.stderr.flush()
        os._exit(1)  # The driver has gone.

    def tell(self, event: str, **facts: Any) -> None:
        with self._writing:
            print(json.dumps({"event": event, **facts}), file=self._out, flush=True)

    def ask(self, question: dict[str, Any], **facts: Any) -> dict[str, Any]:
        number = next(self._numbers)
        answer = self._waiting[number] = Future()
        self.tell("question", number=number, question=question, **facts)
        return answer.result()


link = Link()
