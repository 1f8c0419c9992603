"""The largest inputs that Lowerdeck takes. Past these it refuses at once, before any work."""

from collections.abc import Sequence

from lowerdeck.errors import InputError

MAX_OPS = 100_000
MAX_BYTES = 16 * 2**30  # of a model's weights, and of any file that a command reads
MAX_AXIS = 2**31 - 1  # A .pte stores sizes as int32.
_SMALLER = "where a size is dynamic, lower its max, since memory is planned for that"


def require_size(what: object, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{what} has {size:,} bytes, and the limit is {MAX_BYTES >> 30} GiB")


def require_plannable(what: str, shape: Sequence[int], size: int) -> None:
    """Refuse a tensor whose largest shape, of `size` bytes, no program can hold."""
    if max(shape, default=0) > MAX_AXIS:
        limit = f"an axis holds at most {MAX_AXIS:,} values"
    elif size > MAX_BYTES:
        limit = f"its {size:,} bytes are over the limit of {MAX_BYTES >> 30} GiB"
    else:
        return
    raise InputError(f"{what} can have the shape {list(shape)}, and {limit}: {_SMALLER}")
