"""A real scheduler, workers and agent in the test's own process, with a fake controller and clock."""
