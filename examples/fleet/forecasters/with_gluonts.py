"""GluonTS's NPTS, which samples from the same month of earlier years and needs no training."""

import pandas as pd
from gluonts.dataset.pandas import PandasDataset
from gluonts.model.npts import NPTSPredictor


def forecast(history: pd.Series, months: int, coverage: float) -> pd.DataFrame:
    predictor = NPTSPredictor(prediction_length=months, kernel_type="uniform")
    (samples,) = predictor.predict(PandasDataset(history.to_period("M")), num_samples=1000)
    tail = (1 - coverage) / 2
    return pd.DataFrame(
        {"forecast": samples.median, "low": samples.quantile(tail), "high": samples.quantile(1 - tail)},
        index=samples.index.to_timestamp(),
    )
