"""Schedules, as the controller lists and starts them."""
