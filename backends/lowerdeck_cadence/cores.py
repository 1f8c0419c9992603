"""The kernels that each of Cadence's runtimes registers, from the executorch wheel's own lists."""

import functools
from importlib import resources
from typing import Literal

import yaml

Core = Literal["hifi", "generic"]
_LISTS = {"hifi": "functions_hifi.yaml", "generic": "functions.yaml"}


@functools.cache
def kernels_of(core: Core) -> frozenset[str]:
    listing = resources.files("executorch.backends.cadence.aot") / _LISTS[core]
    return frozenset(
        f"aten::{entry['op']}" if "op" in entry else entry["func"].partition("(")[0]
        for entry in yaml.load(listing.read_bytes(), yaml.CSafeLoader)
    )
