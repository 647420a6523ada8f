"""examples/fleet, as written: its nightly job, with real Prophet and real GluonTS on two other Pythons."""

import json
import shutil
from pathlib import Path

import numpy as np
from statsmodels.datasets import elnino

EXAMPLE = Path(__file__).parents[2] / "examples/fleet"


def test_the_nightly_job_backtests_every_forecaster_on_one_models_features(workspace):
    private = shutil.ignore_patterns(".daskstack", "Pulumi.*.yaml")
    shutil.copytree(EXAMPLE, workspace.root, ignore=private, dirs_exist_ok=True)
    workspace.up()
    job = workspace.cli("job", "start", "dev", "nightly").stdout.strip()
    workspace.cli("job", "wait", "dev", job)
    output = workspace.cli("logs", "dev", "--job", job).stdout.splitlines()
    rows = {name: rest for name, *rest in (line.split() for line in output if "°C" in line)}
    assert rows.keys() == {"prophet", "gluonts", "normals", "autoregression"}
    assert [rows[name][0].rpartition(".")[0] for name in ("prophet", "gluonts")] == ["3.12", "3.10"]

    by_year = elnino.load_pandas().data.set_index("YEAR")
    past, held_out = by_year.loc[:2002].to_numpy(), by_year.loc[2003:].to_numpy()
    # A forecast that is one month out of step does worse than this, and so does a constant.
    out_of_step = min(np.abs(held_out - np.roll(past.mean(axis=0), shift)).mean() for shift in (-1, 1))
    for name, (_, months, error, _, covered) in rows.items():
        assert int(months) == held_out.size, name
        # El Niño cannot be foreseen from this series, so a far smaller error means that the future leaked.
        assert 0.3 < float(error) < 0.8 * out_of_step, name
        assert 65 <= int(covered.rstrip("%")) < 100, name

    usage = json.loads(workspace.cli("usage", "dev", "--by", "model", "--json").stdout)
    assert {row["model"] for row in usage["rows"] if row["worker_hours"] > 0} == {"climate", *rows}
