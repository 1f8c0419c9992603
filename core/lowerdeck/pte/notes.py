"""What Lowerdeck writes down in a .pte for itself.

Each note is JSON in the program's named data, of which the runtime reads only what it needs.
"""

import json
from typing import Any

from lowerdeck.errors import InputError

# By method, the names of its tensor inputs, where it has more than one.
INPUT_NAMES = "lowerdeck.input_names"
# By method, the scale and zero point of each of its tensor inputs and outputs, or null.
INTEGER_IO = "lowerdeck.integer_io"
# By method, the names of its tensor inputs and the conditions on their shapes, where it has any.
GUARDS = "lowerdeck.guards"
# The keys that the delegates look for in a .ptd file.
EXTERNAL_KEYS = "lowerdeck.external_keys"


def add(store: Any, key: str, value: Any) -> None:
    """`store` is a `NamedDataStore`."""
    store.add_named_data(key, json.dumps(value).encode())


def read(file: Any, key: str, default: Any) -> Any:
    """`file` is a `PTEFile`."""
    entry = file.named_data.pte_data.get(key) if file.named_data else None
    if entry is None:
        return default
    try:
        return json.loads(bytes(file.named_data.buffers[entry.buffer_index]))
    except ValueError:
        raise InputError(f"the program is corrupt: its {key} cannot be read") from None
