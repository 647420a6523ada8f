"""Functions for tests to call by name."""

import contextlib
import threading
import uuid

import daskstack

_gates = {}
has_gpus = threading.Event()


def handle(model):
    return daskstack.model("dev", "model", outputs=model.outputs)


def name(function):
    return f"{function.__module__}:{function.__qualname__}"


@contextlib.contextmanager
def gate():
    """An event that a call can be given by its `name`."""
    event = threading.Event()
    event.name = uuid.uuid4().hex
    _gates[event.name] = event
    try:
        yield event
    finally:
        event.set()


def after(gate, value):
    _gates[gate].wait()
    return value


def echo(value):
    return value


def shapes(*args, keyword):
    def shape(value):
        if isinstance(value, dict):
            return {key: shape(item) for key, item in value.items()}
        return list(map(shape, value)) if isinstance(value, list) else getattr(value, "shape", value)

    return shape([*args, keyword])


def rolling(value, window=1):
    return [value, window]


def rolling_after(gate, window):
    return after(gate, window)


class OnGpu:
    """As a tensor that cannot be unpickled without its device."""

    def __reduce__(self):
        return _load_on_gpu, ()


def _load_on_gpu():
    if not has_gpus.is_set():
        raise RuntimeError("no GPU here")
    return OnGpu()


class Fitted:
    def __init__(self, slope, has_lock=False):
        self.slope, self.lock = slope, has_lock and threading.Lock()

    def predict(self, x):
        return self.slope * x
