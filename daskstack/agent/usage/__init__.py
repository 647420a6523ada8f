"""Measures whose tasks take each worker's time, and how much memory and CPU they use."""
