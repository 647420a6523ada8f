"""Logs and jobs: what the command line does with the user's own access to a stack's pods or processes."""
