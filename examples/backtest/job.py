"""Backtests forecasts of Mauna Loa's CO2: loading on `cpu`, fitting on `gpu`, scoring on `highmem`.

The series is C. D. Keeling's and T. P. Whorf's, in the public domain, as statsmodels ships it.
"""

import sys
from typing import Any

import pandas as pd

import daskstack

CUTOFF_YEARS = (1985, 1988, 1991, 1994, 1997)
HORIZON_MONTHS = 48
METHODS = ("Holt-Winters", "seasonal naive")

Fold = dict[str, Any]


def load(year: int) -> Fold:
    from statsmodels.datasets import co2

    monthly = co2.load_pandas().data["co2"].resample("MS").mean()
    # Gaps are filled from the past alone, so that nothing after the cut-off leaks in.
    history = monthly[: str(year)].interpolate()
    actual = monthly[str(year + 1) :].iloc[:HORIZON_MONTHS]
    return {"year": year, "history": history, "actual": actual, "load": daskstack.current_group()}


def fit(fold: Fold) -> Fold:
    from statsmodels.tsa.holtwinters import ExponentialSmoothing

    history, months = fold["history"], fold["actual"].index
    model = ExponentialSmoothing(history, trend="add", seasonal="add", seasonal_periods=12).fit()
    last_year = history.iloc[-12:].tolist()
    forecasts = {
        "Holt-Winters": model.forecast(len(months)),
        "seasonal naive": pd.Series([last_year[month % 12] for month in range(len(months))], months),
    }
    return fold | forecasts | {"fit": daskstack.current_group()}


def score(folds: list[Fold]) -> tuple[pd.DataFrame, str | None]:
    errors = {
        fold["year"]: {method: (fold[method] - fold["actual"]).abs().mean() for method in METHODS}
        for fold in folds
    }
    return pd.DataFrame(errors).T.rename_axis(columns="data until"), daskstack.current_group()


def plot(folds: list[Fold], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    observed = pd.concat([folds[-1]["history"], folds[-1]["actual"]])[str(CUTOFF_YEARS[0] - 2) :]
    axes.plot(observed, color="0.25", linewidth=1, label="observed")
    for fold in folds:
        axes.plot(fold["Holt-Winters"], linewidth=1.5, label=f"forecast from the end of {fold['year']}")
    axes.set(title=f"CO2 at Mauna Loa: {HORIZON_MONTHS}-month Holt-Winters backtests", ylabel="ppm")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(plot_path: str) -> None:
    with daskstack.connect("dev", "co2") as client:
        data = [client.submit(load, year) for year in CUTOFF_YEARS]
        fitted = [client.submit(fit, fold, resources={"GPU": 1}) for fold in data]
        errors, scored_on = client.submit(score, fitted, resources={"MEMORY": 70e9}).result()
        folds = client.gather(fitted)

    print(f"\nMean absolute error over the next {HORIZON_MONTHS} months, in ppm:\n{errors.round(2)}\n")
    for stage in ("load", "fit"):
        print(f"{stage:5} ran on {', '.join(sorted({fold[stage] for fold in folds}))}")
    print(f"score ran on {scored_on}")
    plot(folds, plot_path)
    print(f"\nThe plot is in {plot_path}\n")


if __name__ == "__main__":
    main(sys.argv[1])
