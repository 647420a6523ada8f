"""One driver calls 60 sleeping models on the test cluster, and gives each a Ref of another model."""

import concurrent.futures
import contextlib
import time

import psutil

import daskstack
from benchmarks.harness import cluster_and_namespace, deployed
from tests.support import tasks

MODELS = 60
# What a scheduler and one worker take of this machine, with room to spare.
_BYTES_PER_MODEL = 250 * 2**20


def main() -> int:
    cluster, namespace = cluster_and_namespace()
    names = [f"model{number}" for number in range(MODELS)]
    # The workers have a node apart from the schedulers, since one has too few cores for both.
    groups = {"cpu": {"pool": "highmem", "cpu": "500m", "memory": "1Gi", "max": 1, "idle_timeout": "5s"}}
    file = cluster.stack(namespace, groups=groups, models={name: {} for name in ["source", *names]})
    file["scheduler"] |= {"idle_timeout": "10s"}
    with deployed(file) as stack, daskstack.model("dev", "source", outputs=stack.outputs) as source:
        asleep = sum(one["state"] == "asleep" for one in tasks.status(stack).values())
        wave = min(max(psutil.virtual_memory().available // _BYTES_PER_MODEL, 1), MODELS)
        began, results, times = time.perf_counter(), [], []
        base = source.defer("builtins:int", "1000")
        for first in range(0, MODELS, wave):
            with contextlib.ExitStack() as handles:
                calls = [
                    handles.enter_context(daskstack.model("dev", name, outputs=stack.outputs)).submit(
                        "operator:add", base, number
                    )
                    for number, name in enumerate(names[first : first + wave], first)
                ]
                times += [time.perf_counter() - began for _ in concurrent.futures.as_completed(calls)]
                results += [call.exception() or call.result() for call in calls]
    wrong = {names[number]: one for number, one in enumerate(results) if one != 1000 + number}
    print(f"{asleep} models asleep, in waves of {wave}: {MODELS - len(wrong)} of {MODELS} results are right")
    print(f"the first after {times[0]:.0f} s, the last after {times[-1]:.0f} s; wrong: {wrong or 'none'}")
    return bool(wrong)
