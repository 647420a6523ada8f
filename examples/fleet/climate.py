"""What the model `climate` runs: it has the data, makes the features and judges the forecasts.

The series is the monthly sea surface temperature of the Niño 1+2 region from 1950 to 2010. It is from NOAA's
National Weather Service, in the public domain, as statsmodels ships it.
"""

import pandas as pd
from statsmodels.datasets import elnino


def temperatures() -> pd.Series:
    by_year = elnino.load_pandas().data.set_index("YEAR")
    months = pd.date_range(f"{by_year.index[0]:.0f}-01", periods=by_year.size, freq="MS")
    return pd.Series(by_year.to_numpy().ravel(), months)


def features(last_year: int) -> pd.DataFrame:
    """Each month's temperature, its calendar month's mean, and the difference. Nothing later is used."""
    known = temperatures()[: str(last_year)]
    normal = known.groupby(known.index.month).transform("mean")
    return pd.DataFrame({"temperature": known, "normal": normal, "anomaly": known - normal})


def score(forecasts: list[pd.DataFrame]) -> dict[str, float]:
    predicted = pd.concat(forecasts)
    actual = temperatures()[predicted.index].to_numpy()
    return {
        "months": len(actual),
        "error": (predicted["forecast"] - actual).abs().mean(),
        "covered": ((predicted["low"] <= actual) & (actual <= predicted["high"])).mean(),
    }
