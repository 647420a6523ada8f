"""The parts of `daskstack.model`."""
