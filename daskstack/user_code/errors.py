"""The error about users' code."""

from daskstack.errors import DaskStackError


class CodeError(DaskStackError):
    """The user's own modules cannot be sent or unpacked."""
