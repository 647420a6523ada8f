"""The test bed's one exception."""


class TestbedError(RuntimeError):
    """The test bed could not do what was asked. The message says what to do about it."""

    __test__ = False
