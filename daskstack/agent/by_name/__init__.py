"""Calls by name and their Refs, in schedulers and workers."""
