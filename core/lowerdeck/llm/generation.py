"""Generates tokens with a language model's .pte."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from lowerdeck.errors import InputError
from lowerdeck.execute.stock import Executor
from lowerdeck.llm import protocol
from lowerdeck.llm.protocol import Interface
from lowerdeck.pte import Pte


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. At temperature 0 it is the likeliest."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()

    @classmethod
    def of(cls, settings: Any, is_chat: bool, **given: Any) -> "Sampling":
        """A chat starts from the model's own settings. What is given wins, unless it is None."""
        names = ["suppress_tokens", "begin_suppress_tokens", *["repetition_penalty"] * is_chat]
        draws = is_chat and bool(settings.do_sample)
        names += ["temperature", "top_k", "top_p"] * draws
        own = {name: getattr(settings, name) for name in names}
        # Asking to narrow the draw means that there is one.
        narrows = draws or given.get("top_k") is not None or given.get("top_p") is not None
        pairs: Any = ({"temperature": float(narrows)}, own, given)
        return cls(**{k: v for each in pairs for k, v in each.items() if v is not None})

    def processors(self, prompt: int) -> Any:
        wanted: list[Any] = [
            self.repetition_penalty != 1
            and transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)),
            self.suppress_tokens
            and transformers.SuppressTokensLogitsProcessor(self.suppress_tokens),
            self.begin_suppress_tokens
            and transformers.SuppressTokensAtBeginLogitsProcessor(
                self.begin_suppress_tokens, prompt
            ),
            self.temperature and transformers.TemperatureLogitsWarper(float(self.temperature)),
            self.top_k and transformers.TopKLogitsWarper(self.top_k),
            self.top_p < 1 and transformers.TopPLogitsWarper(self.top_p),
        ]
        return transformers.LogitsProcessorList(filter(None, wanted))


class Generator:
    """It remembers what the program's state holds, so a text that goes on is not fed again."""

    def __init__(self, pte: Pte, executor: Executor) -> None:
        self._executor, names = executor, pte.plans.keys()
        needed = (protocol.IS_DYNAMIC, protocol.MAX_CHUNK, protocol.MAX_CONTEXT)
        if missing := [name for name in needed if name not in names]:
            raise InputError(
                f"the program has no method {missing[0]}, so it is not a language model: "
                "make one with `lowerdeck llm`"
            )
        is_dynamic, chunk, self.max_context = (executor.run(name, [])[0] for name in needed)
        self._interface = Interface.up_to(chunk if is_dynamic else 1)
        if "prefill" in names:  # as earlier releases wrote for an accelerator
            self._interface = Interface({1: "decode", chunk: "prefill"})
        self._ends = set(
            executor.run(protocol.END_TOKENS, []) if protocol.END_TOKENS in names else ()
        )
        self.has_encoder = protocol.ENCODE in names
        self._source: list[Tensor] = []
        self.fed: list[int] = []

    def encode(self, source: Tensor) -> None:
        self._source, self.fed = self._executor.run(protocol.ENCODE, [source]), []

    def feed(self, tokens: Sequence[int], start: int) -> Tensor:
        """The scores of the token after these."""
        for method, inputs in self._interface.calls(tokens, start):
            scores = self._executor.run(method, [*inputs, *self._source])[0]
        self.fed[start:] = tokens
        return scores.reshape(-1, scores.shape[-1])[-1]

    def after(
        self, prompt: Sequence[int], most: int, sampling: Sampling | None = None, seed: int = 0
    ) -> Iterator[int]:
        """It stops at an end token, or when the context is full."""
        room, tokens, sampling = (
            self.max_context - len(prompt),
            list(prompt),
            sampling or Sampling(),
        )
        if not prompt:
            raise InputError("the prompt is empty")
        if room < 1:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, and the program's context holds "
                f"{self.max_context:,} with the answer: lower the model with a larger --max-context"
            )
        dice, processors = torch.Generator().manual_seed(seed), sampling.processors(len(prompt))
        # A recurrent state cannot go back, so any other text starts again.
        start = len(self.fed) if self.fed == tokens[:-1][: len(self.fed)] else 0
        for _ in range(min(most, room)):
            scores = processors(torch.tensor([tokens]), self.feed(tokens[start:], start)[None])[0]
            drawn = (
                scores.softmax(0).multinomial(1, generator=dice) if sampling.temperature else None
            )
            token, start = int(scores.argmax() if drawn is None else drawn), len(tokens)
            if token in self._ends:
                return
            tokens.append(token)
            yield token

    def opening(self, settings: Any) -> list[int]:
        """The first tokens of an encoder-decoder's answer. The language is the likeliest."""
        tokens = [settings.decoder_start_token_id or 0]
        if languages := list((getattr(settings, "lang_to_id", None) or {}).values()):
            tokens += [languages[int(self.feed(tokens, 0)[languages].argmax())]]
            tokens += [settings.task_to_id["transcribe"]]
        forced = (settings.forced_bos_token_id, getattr(settings, "no_timestamps_token_id", None))
        return tokens + [each for each in forced if each is not None]
