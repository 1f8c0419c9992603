"""Keeps the old names of modules that have moved, so that released programs still import."""

import importlib
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Forwarder(MetaPathFinder, Loader):
    """Importing an old name gives the very module that has today's."""

    def __init__(self, moved: Mapping[str, str]) -> None:
        self._moved = moved

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._moved else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._moved[module.__name__])


def keep_old_names(package: str, moved: Mapping[str, str]) -> None:
    """`moved` maps each old name within `package` to the whole name of today's module."""
    # It goes first, or a folder of stale bytecode under an old name would be found instead.
    sys.meta_path.insert(0, Forwarder({f"{package}.{old}": new for old, new in moved.items()}))
