"""`python -m benchmarks [NAME...]` runs the benchmarks named, or all but the soak."""

import os
import subprocess
import sys
from importlib import import_module

ON_THIS_MACHINE = ("validate", "routing", "backpressure", "calls")
ON_THE_TEST_CLUSTER = ("start", "stages", "operator", "fleet", "deploy", "preview")
ONLY_WHEN_NAMED = ("soak",)
EVERY = ON_THIS_MACHINE + ON_THE_TEST_CLUSTER + ONLY_WHEN_NAMED


def main(names: list[str]) -> int:
    if unknown := set(names) - set(EVERY):
        sys.exit(f"No benchmark is named {', '.join(unknown)}. Choose from {EVERY}.")
    os.environ |= {"PULUMI_SKIP_UPDATE_CHECK": "true", "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true"}
    names = names or [*ON_THIS_MACHINE, *ON_THE_TEST_CLUSTER]
    need_a_cluster = (
        [] if "DASKSTACK_TESTBED" in os.environ else [n for n in names if n in ON_THE_TEST_CLUSTER]
    )
    for name in names:
        if name not in need_a_cluster:
            print(f"\n== {name}", flush=True)
            import_module(f"benchmarks.{name}").main()
    if need_a_cluster:
        for name in need_a_cluster:
            # The test cluster reaches no package index.
            getattr(import_module(f"benchmarks.{name}"), "prepare", lambda: None)()
        again = [sys.executable, "-m", "benchmarks", *need_a_cluster]
        return subprocess.run(
            [sys.executable, "-m", "tests.testbed", "run", "--", *again], check=False
        ).returncode
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
