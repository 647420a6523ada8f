"""The jobs, as plain data that the simulator, the floor and a real client can each play."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

# Each group's `max`. A group has a pool of the same name to itself, and its workers have one thread.
GROUPS = {"cpu": 8, "highmem": 4, "gpu": 4}
DEFAULT_GROUP = "cpu"
_HOUR = 3600


@dataclass(frozen=True)
class Stage:
    # The name by which Dask, and so the memory, knows its tasks.
    kind: str
    group: str
    # Of each task.
    seconds: tuple[float, ...]

    def inputs(self, task: int, before: "Stage | None") -> range:
        """The tasks of the stage before that this task needs: its even part of them."""
        theirs, ours = len(before.seconds) if before else 0, len(self.seconds)
        return range(task * theirs // ours, -(-(task + 1) * theirs // ours))


@dataclass(frozen=True)
class Job:
    """One graph. It is submitted at `at`, or when its model's previous job has ended if that is later."""

    stages: tuple[Stage, ...]
    model: str = "model"
    at: float = 0
    # Its user presses Ctrl-C this long after its first task has begun.
    interrupted_after: float | None = None

    def with_inputs(self) -> Iterator[tuple[Stage, Stage | None]]:
        """Each stage, with the one before it."""
        return zip(self.stages, (None, *self.stages), strict=False)

    def slowed(self, factor: float) -> "Job":
        stages = (replace(one, seconds=tuple(factor * each for each in one.seconds)) for one in self.stages)
        return replace(self, stages=tuple(stages))


FAN_OUT = Job((Stage("backtest", "cpu", (40,) * 8),))
THREE_STAGES = Job(
    (Stage("load", "cpu", (20,) * 8), Stage("train", "gpu", (20,) * 4), Stage("report", "highmem", (5,)))
)
TINY_TASKS = Job((Stage("lookup", "cpu", (0.001,) * 10_000),))


def mixed_day(seed: int, day: int = 0) -> list[Job]:
    """Eight hours of four models, in order of time.

    Each model has three programs, which are the same on every day of a seed. Its user runs them in two or
    three sittings, with reruns minutes apart.
    """
    chance, jobs = random.Random(f"{seed} {day}"), []
    for model in ("forecast", "ranker", "pricing", "vision"):
        programs = _programs(model, random.Random(f"{seed} {model}"))
        at = chance.uniform(0, 2 * _HOUR)
        while at < 8 * _HOUR:
            program = chance.choice(programs)
            for _ in range(chance.randint(2, 6)):
                program = program if chance.random() < 0.7 else chance.choice(programs)
                stages = tuple(_jittered(stage, chance) for stage in program)
                interrupted_after = chance.uniform(5, 40) if chance.random() < 0.3 else None
                jobs.append(Job(stages, model, at, interrupted_after))
                at += chance.uniform(120, 600)
            at += chance.uniform(1.5 * _HOUR, 4 * _HOUR)
    return sorted(jobs, key=lambda job: job.at)


def _programs(model: str, chance: random.Random) -> list[list[Stage]]:
    programs = [_fan_out(chance), _pipeline(chance), chance.choice([_fan_out, _tiny_tasks])(chance)]
    return [
        [replace(stage, kind=f"{stage.kind}_{model}{letter}") for stage in stages]
        for stages, letter in zip(programs, "abc", strict=True)
    ]


def _fan_out(chance: random.Random) -> list[Stage]:
    group = chance.choice(["cpu", "cpu", "gpu", "highmem"])
    return [Stage("backtest", group, (chance.choice([10, 20, 40, 120]),) * chance.choice([1, 3, 8, 16, 40]))]


def _pipeline(chance: random.Random) -> list[Stage]:
    width = chance.choice([4, 8, 16])
    return [
        Stage("load", "cpu", (chance.choice([5, 20, 60]),) * width),
        Stage("train", "gpu", (chance.choice([20, 60, 180]),) * (width // chance.choice([2, 4]))),
        Stage("report", "highmem", (chance.choice([5, 30]),)),
    ]


def _tiny_tasks(chance: random.Random) -> list[Stage]:
    return [Stage("lookup", "cpu", (0.001,) * chance.choice([500, 2000]))]


def _jittered(stage: Stage, chance: random.Random) -> Stage:
    return replace(stage, seconds=tuple(each * chance.uniform(0.8, 1.2) for each in stage.seconds))
