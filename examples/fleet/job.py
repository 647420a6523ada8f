"""Backtests a fleet of forecasters, each in its own environment. This driver imports none of them.

Histories, fitted models and forecasts stay on the workers, as Refs. Only the scores come here.
"""

import contextlib

import daskstack

ENV = "dev"
# For each forecaster in stacks/dev.yaml, its module.
FORECASTERS = {
    "prophet": "forecasters.with_prophet",
    "gluonts": "forecasters.with_gluonts",
    "normals": "forecasters.with_normals",
    "autoregression": "forecasters.with_autoregression",
}
CUTOFF_YEARS = (2002, 2004, 2006, 2008)
HORIZON_MONTHS = 24
COVERAGE = 0.8


def main() -> None:
    with contextlib.ExitStack() as handles:
        climate = handles.enter_context(daskstack.model(ENV, "climate"))
        features = [climate.defer("climate:features", year) for year in CUTOFF_YEARS]
        # No result is awaited until all is submitted, so the models work side by side.
        pythons, scores = {}, {}
        for name, module in FORECASTERS.items():
            model = handles.enter_context(daskstack.model(ENV, name))
            pythons[name] = model.submit("platform:python_version")
            fitted = [model.defer(f"{module}:fit", one, coverage=COVERAGE) for one in features]
            forecasts = [model.defer(f"{module}:forecast", one, months=HORIZON_MONTHS) for one in fitted]
            scores[name] = climate.submit("climate:score", forecasts)
        ranking = sorted(scores, key=lambda name: scores[name].result()["error"])
        print(f"{'':16}{'python':10}months  mean error  within {COVERAGE:.0%} interval")
        for name in ranking:
            row = "{months:6}  {error:7.2f} °C  {covered:19.0%}".format(**scores[name].result())
            print(f"{name:16}{pythons[name].result():10}{row}")


if __name__ == "__main__":
    main()
