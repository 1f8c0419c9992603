"""Takes absolute paths out of what users pass on, such as reports and pages."""

import os
import re
from pathlib import Path
from typing import Any

# A folder's name may have spaces inside, and then no colon, which is what follows a path in prose.
_FOLDER = r"(?:[^\s/\\]+|[^\s/\\:][^/\\\n:]* [^/\\\n:]*[^\s/\\:])"
_START = r"(?<![^\s(\[\"'=,])"
_FOLDERS = re.compile(rf"{_START}(?:/|[A-Za-z]:\\)(?:(?>{_FOLDER}[/\\]))+")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


def made_relative(value: Any, base: Path | None = None) -> Any:
    """JSON data in which each path starts from its installed package, or else from `base`.

    That is the current folder by default. Of any other path, only the last name stays.
    """
    root = os.path.abspath(base or "").rstrip(os.sep) + os.sep

    def shortened(match: re.Match[str]) -> str:
        if installed := _INSTALLED.match(match[0]):
            return match[0][installed.end() :]
        return match[0].removeprefix(root) if root != os.sep and match[0].startswith(root) else ""

    def convert(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: convert(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(map(convert, item))
        if isinstance(item, str) and ("/" in item or "\\" in item):
            return _FOLDERS.sub(shortened, item)
        return item

    return convert(value)
