"""Finding a stack, and reaching its controller and schedulers."""
