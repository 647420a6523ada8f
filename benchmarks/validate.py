"""How `daskstack validate` grows with the number of models: python -m benchmarks.validate"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import yaml

from daskstack.plan.review import load_reviewed

SMALL, LARGE = 60, 600
MOST_RATIO = 12
RUNS = 7

_SHARED = Path(__file__).parents[1] / "stacks" / "models.yaml"


def write_stack(project: Path, models: int) -> Path:
    """Every model has a shape of its own, so that no check is shared between them."""
    stack = yaml.safe_load(_SHARED.read_text()) | {
        "target": "gke",
        "gke": {"project": "acme-ml", "location": "us-central1-a"},
        "models": {
            f"model-{index}": {
                "image": f"registry.example.com/model-{index}:1",
                "groups": {"cpu": {"memory": f"{4096 + index}Mi"}, "highmem": {}, "gpu": {"per_node": 1}},
                "buckets": {"read": [f"data-{index}"]},
            }
            for index in range(models)
        },
    }
    path = project / "stacks" / f"models{models}.yaml"
    path.write_text(yaml.safe_dump(stack, sort_keys=False))
    return path


def whole_command(path: Path) -> None:
    command = [sys.executable, "-m", "daskstack.cli", "validate", path.stem]
    subprocess.run(command, cwd=path.parents[1], check=True, capture_output=True)


def checks_alone(path: Path) -> None:
    load_reviewed(path, path.stem)


def measure(run: Callable[[Path], None], paths: list[Path]) -> list[list[float]]:
    """Seconds by path. The sizes take turns, so that a busy machine slows both."""
    times: list[list[float]] = [[] for _ in paths]
    run(paths[0])
    for _ in range(RUNS):
        for path, samples in zip(paths, times, strict=True):
            started = time.perf_counter()
            run(path)
            samples.append(time.perf_counter() - started)
    return times


def main() -> None:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        (project / "stacks").mkdir()
        (project / "Pulumi.yaml").write_text("name: benchmark\nruntime: python\n")
        paths = [write_stack(project, models) for models in (SMALL, LARGE)]
        for run in (whole_command, checks_alone):
            small, large = measure(run, paths)
            ratios.append(statistics.median(large) / statistics.median(small))
            spans = (
                f"{models} models {statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})"
                for models, times in ((SMALL, small), (LARGE, large))
            )
            print(f"{run.__name__.replace('_', ' ')}: {', '.join(spans)}, ratio {ratios[-1]:.1f}")
    if ratios[0] > MOST_RATIO:
        sys.exit(f"{LARGE} models take over {MOST_RATIO} times as long as {SMALL}.")


if __name__ == "__main__":
    main()
