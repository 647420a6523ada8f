"""Prophet: a piecewise linear trend and a yearly season."""

import pandas as pd
from prophet import Prophet


def fit(features: pd.DataFrame, coverage: float) -> Prophet:
    # Monthly data cannot pin down the ten harmonics that Prophet fits by default.
    model = Prophet(yearly_seasonality=4, interval_width=coverage)
    return model.fit(pd.DataFrame({"ds": features.index, "y": features["temperature"].to_numpy()}))


def forecast(fitted: Prophet, months: int) -> pd.DataFrame:
    future = fitted.make_future_dataframe(months, freq="MS", include_history=False)
    predicted = fitted.predict(future).set_index("ds")
    return pd.DataFrame(
        {"forecast": predicted["yhat"], "low": predicted["yhat_lower"], "high": predicted["yhat_upper"]}
    )
