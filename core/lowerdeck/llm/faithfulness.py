"""Checks that a model gives the same scores with our cache as it does with none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowerdeck.errors import InputError
from lowerdeck.llm.decoder import CachedDecoder
from lowerdeck.util.compare import snr_db

# A model that misreads its cache is far under this. Half floats are near it.
_LEAST_DB, _LEAST_HALF_DB = 70.0, 15.0


@torch.no_grad()
def require_librarys_scores(
    decoder: CachedDecoder, calls: Sequence[Any], sources: Sequence[Tensor]
) -> None:
    """`verify` holds the program to the decoder, which is ours, so this holds that to the model."""
    model, tokens = decoder.model, list[int]()
    try:
        for _, inputs in calls:
            found = decoder(*inputs)
            tokens += [each for each in inputs[0][0].tolist() if each >= 0]
    finally:
        for buffer in decoder.state.buffers():
            buffer.zero_()
    whole = torch.tensor([tokens])
    given = (
        {model.main_input_name: sources[0], "decoder_input_ids": whole}
        if sources
        else {"input_ids": whole}
    )
    ratio = snr_db(found, model(**given, use_cache=False).logits[:, -1].float())
    if not ratio >= (_LEAST_DB if model.dtype.itemsize > 2 else _LEAST_HALF_DB):
        raise InputError(
            f"{type(model).__name__} gives other scores with transformers' static cache than "
            f"without ({ratio:.0f} dB), so it cannot be run a token at a time"
        )
