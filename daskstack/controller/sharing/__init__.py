"""Fair shares of each pool, over all models. Pure: the time is passed in."""
