"""coremltools, imported and called without its chatter."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator

__all__ = ["PASS_REGISTRY", "ct", "load_program", "mb", "mil", "quiet", "to_spec", "types"]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    if os.environ.get("LOWERDECK_VERBOSE"):
        yield
        return
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


with quiet():
    import coremltools as ct
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil import mil
    from coremltools.converters.mil.backend.mil.load import load as to_spec
    from coremltools.converters.mil.frontend.milproto.load import load as load_program
    from coremltools.converters.mil.mil import types
    from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY
