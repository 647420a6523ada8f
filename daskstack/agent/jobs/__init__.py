"""Keeps apart the jobs that share a scheduler: their tasks, their output and their plugins."""
