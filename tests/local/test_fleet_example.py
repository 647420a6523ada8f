"""examples/fleet, as written: real Prophet and real GluonTS on two Pythons, behind one driver."""

import shutil
import sys
from pathlib import Path

import numpy as np
from statsmodels.datasets import elnino

EXAMPLE = Path(__file__).parents[2] / "examples/fleet"


def test_two_pythons_forecast_one_series_for_one_driver(workspace):
    private = shutil.ignore_patterns(".daskstack", "Pulumi.*.yaml")
    shutil.copytree(EXAMPLE, workspace.root, ignore=private, dirs_exist_ok=True)
    workspace.up()
    _, *rows = map(str.split, workspace.run(sys.executable, "job.py").stdout.splitlines())
    assert {name: python.rpartition(".")[0] for name, python, *_ in rows} == {
        "prophet": "3.12",
        "gluonts": "3.10",
    }

    by_year = elnino.load_pandas().data.set_index("YEAR")
    past, held_out = by_year.loc[:2002].to_numpy(), by_year.loc[2003:].to_numpy()
    # A forecast that is one month out of step does worse than this, and so does a constant.
    out_of_step = min(np.abs(held_out - np.roll(past.mean(axis=0), shift)).mean() for shift in (-1, 1))
    for name, _, months, error, _, covered in rows:
        assert int(months) == held_out.size, name
        # El Niño cannot be foreseen from this series, so a far smaller error means that the future leaked.
        assert 0.3 < float(error) < 0.8 * out_of_step, name
        assert 65 <= int(covered.rstrip("%")) < 100, name
