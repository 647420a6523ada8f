"""What two processes agree on. Each may be of another release, so fields are added and never renamed."""
