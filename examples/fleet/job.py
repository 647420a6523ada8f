"""Backtests Prophet against GluonTS from one driver, which imports neither and may be on any Python.

The series is the monthly sea surface temperature of the Niño 1+2 region from 1950 to 2010. It is from NOAA's
National Weather Service, in the public domain, as statsmodels ships it.
"""

import contextlib

import pandas as pd
from statsmodels.datasets import elnino

import daskstack

# For each model in stacks/dev.yaml, the function to call in its environment.
FORECASTERS = {
    "prophet": "forecasters.with_prophet:forecast",
    "gluonts": "forecasters.with_gluonts:forecast",
}
CUTOFF_YEARS = (2002, 2004, 2006, 2008)
HORIZON_MONTHS = 24
COVERAGE = 0.8


def load_temperatures() -> pd.Series:
    by_year = elnino.load_pandas().data.set_index("YEAR")
    months = pd.date_range(f"{by_year.index[0]:.0f}-01", periods=by_year.size, freq="MS")
    return pd.Series(by_year.to_numpy().ravel(), months)


def score(forecasts: pd.DataFrame, observed: pd.Series) -> dict[str, str]:
    actual = observed[forecasts.index]
    covered = actual.between(forecasts["low"], forecasts["high"]).mean()
    return {
        "months": str(len(actual)),
        "mean error": f"{(forecasts['forecast'] - actual).abs().mean():.2f} °C",
        f"within {COVERAGE:.0%} interval": f"{covered:.0%}",
    }


def main() -> None:
    observed = load_temperatures()
    histories = [observed[: str(year)] for year in CUTOFF_YEARS]
    scores = {}
    with contextlib.ExitStack() as handles:
        models = {name: handles.enter_context(daskstack.model("dev", name)) for name in FORECASTERS}
        # Everything is submitted before any result is awaited, so the models wake and work side by side.
        calls = {
            name: model.map(FORECASTERS[name], histories, months=HORIZON_MONTHS, coverage=COVERAGE)
            for name, model in models.items()
        }
        for name, model in models.items():
            forecasts = pd.concat(call.result() for call in calls[name])
            python = model.submit("platform:python_version").result()
            scores[name] = {"python": python, **score(forecasts, observed)}
    print(pd.DataFrame(scores).T.to_string())


if __name__ == "__main__":
    main()
