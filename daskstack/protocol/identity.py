"""Whose a Dask client is. It is a part of the client's id, which a plain `Client` takes from a variable."""

import re
import secrets
from dataclasses import dataclass
from urllib.parse import quote, unquote

from daskstack.errors import printable

# Dask's own variable for `Client(name=...)`.
CLIENT_NAME_VARIABLE = "DASK_CLIENT_NAME"
# Begins the id of a job that is only a connected process.
CLIENT_PREFIX = "client-"
LONGEST_NAME = 80

_LABEL = re.compile(r"\[job=([^,\]]+),user=([^,\]]*),script=([^,\]]*)\]")


@dataclass(frozen=True, slots=True)
class Identity:
    job: str
    user: str
    script: str = ""

    @classmethod
    def of_client(cls, client: str) -> "Identity":
        """`client` is a Dask client's id."""
        found = _LABEL.search(client)
        return cls(*map(unquote, found.groups())).tidied() if found else UNKNOWN

    @classmethod
    def other_jobs(cls, user: str) -> "Identity":
        """Stands for those of a user's jobs that are too many to keep apart."""
        return cls(f"others-of-{user}", user, "(other jobs)").tidied()

    @property
    def label(self) -> str:
        """For a client's name."""
        own = self.tidied()
        job, user, script = (quote(text, safe="@/") for text in (own.job, own.user, own.script))
        return f"[job={job},user={user},script={script}]"

    def tidied(self) -> "Identity":
        """Short, and safe in a line of a log or a table."""
        texts = (self.job, self.user or UNKNOWN.user, self.script)
        return Identity(*(printable(one[:LONGEST_NAME]).replace("\n", " ")[:LONGEST_NAME] for one in texts))

    def __str__(self) -> str:
        return "An unnamed client" if self == UNKNOWN else f"{self.script} of {self.user} (job {self.job})"


UNKNOWN = Identity("unknown", "unknown")


@dataclass(frozen=True)
class Connected:
    who: Identity
    # Seconds since the epoch.
    since: float


def new_client_id() -> str:
    return f"{CLIENT_PREFIX}{secrets.token_hex(4)}"
