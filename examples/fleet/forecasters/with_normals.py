"""The baseline: each month will be as it usually is."""

import pandas as pd

Fitted = tuple[pd.DataFrame, float]


def fit(features: pd.DataFrame, coverage: float) -> Fitted:
    return features, (1 - coverage) / 2


def forecast(fitted: Fitted, months: int) -> pd.DataFrame:
    features, tail = fitted
    future = pd.date_range(features.index[-1], periods=months + 1, freq="MS")[1:]
    normal = features["normal"].groupby(features.index.month).first()[future.month].to_numpy()
    low, high = features["anomaly"].quantile([tail, 1 - tail])
    return pd.DataFrame({"forecast": normal, "low": normal + low, "high": normal + high}, future)
