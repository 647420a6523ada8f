"""Shows what a job's tasks print, in the job's terminal."""

from distributed import Client


def follow(client: Client) -> None:
    """Call it on the client's loop, after each connection to a scheduler."""
