"""The Cloud Storage buckets that a model may use."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import PlainValidator

from daskstack.spec.base import Section
from daskstack.spec.values import Deferred, as_text, check_name, is_deferred, matching

_check_bucket = matching(
    r"[a-z0-9][-a-z0-9_.]{1,220}[a-z0-9]",
    "a bucket. Give its name alone, like acme-data: a grant covers it all",
)


def _bucket(value: object) -> str:
    return _check_bucket(as_text(value).removeprefix("gs://").removesuffix("/"))


def _named_buckets(value: object) -> dict[str, str | Deferred]:
    """By the bucket's own name where it is known, since a grant that is renamed is also revoked."""
    if isinstance(value, Mapping):
        outputs = {check_name(key): one for key, one in value.items() if is_deferred(one)}
        return _named_buckets([one for one in value.values() if not is_deferred(one)]) | outputs
    buckets = value if isinstance(value, list | tuple) else [value]
    if any(map(is_deferred, buckets)):
        raise ValueError("give a bucket that is a Pulumi output a fixed name, like {'results': bucket.name}.")
    return {name: name for name in map(_bucket, buckets)}


NamedBuckets = Annotated[dict[str, str | Deferred], PlainValidator(_named_buckets)]


class Buckets(Section):
    """Writing includes reading."""

    read: NamedBuckets = {}
    write: NamedBuckets = {}
