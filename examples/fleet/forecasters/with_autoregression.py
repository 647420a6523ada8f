"""An autoregression of the anomaly on its last three months, added to each month's normal."""

import pandas as pd
from statsmodels.tsa.ar_model import AutoReg, AutoRegResults

Fitted = tuple[AutoRegResults, pd.Series, float]


def fit(features: pd.DataFrame, coverage: float) -> Fitted:
    normals = features["normal"].groupby(features.index.month).first()
    return AutoReg(features["anomaly"], lags=3).fit(), normals, coverage


def forecast(fitted: Fitted, months: int) -> pd.DataFrame:
    results, normals, coverage = fitted
    known = len(results.model.endog)
    anomaly = results.get_prediction(known, known + months - 1).summary_frame(1 - coverage)
    bounds = anomaly[["mean", "mean_ci_lower", "mean_ci_upper"]]
    predicted = bounds.add(normals[anomaly.index.month].to_numpy(), axis="index")
    return predicted.set_axis(["forecast", "low", "high"], axis="columns")
