"""What the command line does with a running stack: status, checks, logs and jobs."""
