"""Jobs: their records, their files and their logs, the same on every platform."""
