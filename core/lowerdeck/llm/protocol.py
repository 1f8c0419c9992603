"""The methods of a language model's .pte, by the names that ExecuTorch's runners look for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FORWARD, ENCODE = "forward", "encode"
MAX_CONTEXT, MAX_CHUNK = "get_max_context_len", "get_max_seq_len"
IS_DYNAMIC, END_TOKENS = "enable_dynamic_shape", "get_eos_ids"


@dataclass(frozen=True)
class Interface:
    """The numbers of tokens that one call can take, each with the method for it."""

    methods: dict[int, str]
    is_padded: bool = False  # a call is filled up with -1 to the one size

    @classmethod
    def up_to(cls, most: int) -> "Interface":
        return cls(dict.fromkeys(range(1, most + 1), FORWARD))

    def calls(self, tokens: Sequence[int], start: int) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
        """Those that feed these tokens, of which the first is at `start`."""
        done = 0
        while (left := len(tokens) - done) > 0:
            size = max(each for each in self.methods if each <= left or self.is_padded)
            piece = [*tokens[done : done + size], *[-1] * (size - left)]
            yield self.methods[size], (torch.tensor([piece]), torch.tensor([start + done]))
            done += size
