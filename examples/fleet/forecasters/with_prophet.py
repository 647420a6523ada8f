"""Prophet: a piecewise linear trend and a yearly season."""

import pandas as pd
from prophet import Prophet


def forecast(history: pd.Series, months: int, coverage: float) -> pd.DataFrame:
    # Monthly data cannot pin down the ten harmonics that Prophet fits by default.
    model = Prophet(yearly_seasonality=4, interval_width=coverage)
    model.fit(pd.DataFrame({"ds": history.index, "y": history.to_numpy()}))
    future = model.make_future_dataframe(months, freq="MS", include_history=False)
    predicted = model.predict(future).set_index("ds")
    return pd.DataFrame(
        {"forecast": predicted["yhat"], "low": predicted["yhat_lower"], "high": predicted["yhat_upper"]}
    )
