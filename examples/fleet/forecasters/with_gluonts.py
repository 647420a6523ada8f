"""GluonTS's NPTS, which samples from the same month of earlier years and needs no training."""

import pandas as pd
from gluonts.dataset.pandas import PandasDataset
from gluonts.model.npts import NPTSPredictor


def fit(features: pd.DataFrame, coverage: float) -> tuple[PandasDataset, float]:
    return PandasDataset(features["temperature"].to_period("M")), (1 - coverage) / 2


def forecast(fitted: tuple[PandasDataset, float], months: int) -> pd.DataFrame:
    history, tail = fitted
    predictor = NPTSPredictor(prediction_length=months, kernel_type="uniform")
    (samples,) = predictor.predict(history, num_samples=1000)
    return pd.DataFrame(
        {"forecast": samples.median, "low": samples.quantile(tail), "high": samples.quantile(1 - tail)},
        index=samples.index.to_timestamp(),
    )
