"""The largest inputs that Lowerdeck takes. Past these it refuses at once, before any work."""

from lowerdeck.errors import InputError

MAX_OPS = 100_000
MAX_BYTES = 16 * 2**30  # of a model's weights, and of any file that a command reads


def require_size(what: object, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{what} has {size:,} bytes, and the limit is {MAX_BYTES >> 30} GiB")
