"""The code that runs in the models' environments. The driver never imports it.

Each module has `forecast(history, months, coverage)`. It takes a monthly series, and returns a frame of the
following months with the columns `forecast`, `low` and `high`. The last two bound the interval.
"""
