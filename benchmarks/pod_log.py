"""When each pod of a namespace came and went, from one watch: the same clock for whoever made the pods."""

import json
import math
import subprocess
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_LINE = 'jsonpath={.type} {.object.metadata.uid} {.object.metadata.labels}{"\\n"}'


@dataclass
class Life:
    labels: dict[str, str]
    created: float
    gone: float = math.inf


class PodLog:
    def __init__(self, cluster: Any, namespace: str) -> None:
        self._lives: dict[str, Life] = {}
        kubectl = ["kubectl", "--kubeconfig", cluster.kubeconfig, "--namespace", namespace]
        self._watch = subprocess.Popen(
            [*kubectl, "get", "pods", "--watch", "--output-watch-events", "--output", _LINE],
            stdout=subprocess.PIPE,
            text=True,
        )
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        self._watch.terminate()
        self._watch.wait()

    def lives(self, labels: Mapping[str, str], since: float = 0) -> list[Life]:
        if self._watch.poll() is not None:
            raise RuntimeError("The watch of pods has ended, so no count can be trusted.")
        everyone = list(self._lives.values())
        return [life for life in everyone if labels.items() <= life.labels.items() and life.created >= since]

    def count(self, labels: Mapping[str, str]) -> int:
        return sum(math.isinf(life.gone) for life in self.lives(labels))

    def _follow(self) -> None:
        for line in self._watch.stdout or ():
            change, uid, labels = line.split(" ", 2)
            life = self._lives.setdefault(uid, Life(json.loads(labels), time.monotonic()))
            if change == "DELETED":
                life.gone = time.monotonic()
