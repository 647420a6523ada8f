"""Logs and jobs of a stack whose instances are processes on this machine."""
