"""The canonical forms of random ops."""

from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import require
from lowerdeck.forms.table import FORMS, form_each
from lowerdeck.ir.draws import DRAWS, GENERATORS
from lowerdeck.ir.tracer import emit

FORMS.update(DRAWS)


@form_each(*GENERATORS)
def generator(op: Any, shape: list[Any], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    require(not (dtype and dtype.is_complex), "the host draws no complex numbers")
    return emit(op, shape, dtype=dtype or torch.float32)
