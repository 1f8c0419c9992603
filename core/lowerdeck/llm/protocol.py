"""The methods of a language model's .pte, by the names that ExecuTorch's runners look for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FORWARD, PREFILL, DECODE = "forward", "prefill", "decode"
MAX_CONTEXT, MAX_CHUNK = "get_max_context_len", "get_max_seq_len"
IS_DYNAMIC, END_TOKENS = "enable_dynamic_shape", "get_eos_ids"


@dataclass(frozen=True)
class Interface:
    """If `is_dynamic`, `forward` takes up to `chunk` tokens. Else `prefill` takes just that many,
    and `decode` takes one."""

    is_dynamic: bool
    chunk: int
    max_context: int

    def calls(
        self, tokens: Sequence[int], start: int
    ) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
        """Those that feed these tokens, of which the first is at `start`."""
        done = 0
        while left := len(tokens) - done:
            if self.is_dynamic:
                method, count = FORWARD, min(left, self.chunk)
            else:
                method, count = (PREFILL, self.chunk) if left >= self.chunk else (DECODE, 1)
            yield (
                method,
                (torch.tensor([tokens[done : done + count]]), torch.tensor([start + done])),
            )
            done += count
