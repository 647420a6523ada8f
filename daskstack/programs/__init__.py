"""What `python daskstack.zip NAME` starts."""
