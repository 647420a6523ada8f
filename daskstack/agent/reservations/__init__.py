"""Workers that a job has to itself."""
