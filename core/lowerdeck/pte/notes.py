"""What Lowerdeck writes down in a .pte for itself.

Each note is JSON in the program's named data, of which the runtime reads only what it needs.
"""

import json
from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram

from lowerdeck.errors import InputError
from lowerdeck.ir.buckets import method_of
from lowerdeck.ir.nodes import is_tensor
from lowerdeck.ir.program import user_inputs
from lowerdeck.pte.container import PteFile

# By method, the names of its tensor inputs, where it has more than one.
INPUT_NAMES = "lowerdeck.input_names"
# By method, the scale and zero point of each of its tensor inputs and outputs, or null.
INTEGER_IO = "lowerdeck.integer_io"
# The vendor's estimates for the whole program, by name, where its compiler gives any.
COST = "lowerdeck.cost"
# The keys that the delegates look for in a .ptd file.
EXTERNAL_KEYS = "lowerdeck.external_keys"


def about(programs: Mapping[str, ExportedProgram]) -> dict[str, bytes]:
    """The notes for a program with these methods."""
    programs = {method_of(name): each for name, each in programs.items()}
    names = {k: [n.name for n in user_inputs(p) if is_tensor(n)] for k, p in programs.items()}
    grids = {k: p.graph_module.meta.get(INTEGER_IO) for k, p in programs.items()}
    found = {
        INPUT_NAMES: {method: each for method, each in names.items() if len(each) > 1},
        INTEGER_IO: {method: each for method, each in grids.items() if each},
    }
    return {key: encoded(value) for key, value in found.items() if value}


def encoded(value: Any) -> bytes:
    return json.dumps(value).encode()


def read(file: PteFile, key: str, default: Any) -> Any:
    try:
        return json.loads(bytes(file.named_data[key])) if key in file.named_data else default
    except ValueError:
        raise InputError(f"the program is corrupt: its {key} cannot be read") from None
