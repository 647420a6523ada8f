"""The code that runs in the forecasters' environments. The driver never imports it.

Each module has `fit(features, coverage)`, which takes a frame of `climate.features` and returns any object.
`forecast(fitted, months)` makes of that a frame of the following months, with the columns `forecast`, `low`
and `high`. The last two bound the interval.
"""
