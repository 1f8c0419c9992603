"""Generates tokens with a language model's .pte."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lowerdeck.errors import InputError
from lowerdeck.execute.stock import Executor
from lowerdeck.llm import protocol
from lowerdeck.pte import Pte


class Generator:
    def __init__(self, pte: Pte, executor: Executor) -> None:
        self._executor, self._names = executor, pte.plans.keys()
        needed = (protocol.IS_DYNAMIC, protocol.MAX_CHUNK, protocol.MAX_CONTEXT)
        if missing := [name for name in needed if name not in self._names]:
            raise InputError(
                f"the program has no method {missing[0]}, so it is not a language model: "
                "make one with `lowerdeck llm`"
            )
        self.interface = protocol.Interface(*(executor.run(name, [])[0] for name in needed))
        if not (self.interface.is_dynamic or protocol.PREFILL in self._names):
            raise InputError("the program has neither a dynamic length nor a prefill method")
        has_ends = protocol.END_TOKENS in self._names
        self._ends = set(executor.run(protocol.END_TOKENS, []) if has_ends else ())

    def feed(self, tokens: Sequence[int], start: int) -> Tensor:
        """The scores of the token after these."""
        for method, inputs in self.interface.calls(tokens, start):
            scores = self._executor.run(method, inputs)[0]
        return scores.reshape(-1, scores.shape[-1])[-1]

    def after(
        self, prompt: Sequence[int], most: int, temperature: float = 0.0, seed: int = 0
    ) -> Iterator[int]:
        """It stops at an end token, or when the context is full."""
        room = self.interface.max_context - len(prompt)
        if not prompt:
            raise InputError("the prompt is empty")
        if room < 1:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, and the program's context holds "
                f"{self.interface.max_context:,} with the answer: lower the model with a larger "
                "--max-context"
            )
        dice, tokens, start = torch.Generator().manual_seed(seed), list(prompt), 0
        for _ in range(min(most, room)):
            scores = self.feed(tokens, start)
            if temperature:
                token = int((scores / temperature).softmax(0).multinomial(1, generator=dice))
            else:
                token = int(scores.argmax())
            if token in self._ends:
                return
            yield token
            tokens, start = [token], start + len(tokens)
