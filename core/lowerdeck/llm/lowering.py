"""Lowers a language model, with the constant methods that ExecuTorch's runners read."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from lowerdeck.api import lower
from lowerdeck.errors import InputError, UnsupportedError, VerificationError
from lowerdeck.llm.decoder import CachedDecoder, Encoder
from lowerdeck.llm.faithfulness import require_librarys_scores
from lowerdeck.llm.own_text import own_texts
from lowerdeck.llm.protocol import (
    ENCODE,
    END_TOKENS,
    FORWARD,
    IS_DYNAMIC,
    MAX_CHUNK,
    MAX_CONTEXT,
    Interface,
)
from lowerdeck.lowered import Lowered
from lowerdeck.options import Feeding, Options
from lowerdeck.target import Target
from lowerdeck.util import progress

# The most tokens in one piece: where the length may vary, and where it may not.
_CHUNK, _FIXED_CHUNK = 128, 32
_STEPS, _SHORT_PIECE, _USUAL_CONTEXT = 3, 8, 1024
Call = tuple[str, tuple[Tensor, ...]]


@dataclass(frozen=True)
class LanguageModel:
    """How one model is lowered for one target."""

    model: Any  # from transformers
    target: Target
    max_context: int
    chunk: int | None = None
    # Whether the runtime has the kernels that work on a cache in place.
    cache_kernels: bool = True
    first_token: int | None = None  # that the tokenizer puts before every text
    sources: Sequence[Tensor] = ()  # for an encoder-decoder, inputs of its encoder

    def __post_init__(self) -> None:
        limit = position_limit(self.model) or self.max_context
        if not 2 + _STEPS <= self.max_context <= limit:
            raise InputError(f"the context must hold from {2 + _STEPS} to {limit:,} tokens")
        if self.chunk is not None and not 2 <= self.chunk <= self.max_context - _STEPS:
            raise InputError(f"a chunk must have from 2 to {self.max_context - _STEPS} tokens")

    def own_texts(self, tokenizer: Any) -> list[list[int]]:
        return own_texts(self.model, tokenizer, min(_CHUNK, self.max_context), self.max_context)

    def lower(
        self,
        *texts: list[int],
        prompt: list[int] | None = None,
        tests: Sequence[list[int]] = (),
        **options: Any,
    ) -> Lowered:
        """`texts` are tokens to calibrate on, `prompt` to verify on, and `tests` to judge on.

        The options are those of `lowerdeck.lower`. A model may not export with a length that
        varies, so each way to cut a prompt into pieces is tried in turn.
        """
        *ways, last = self._ways(Options(runner=options.get("runner")).chosen_runner)
        for way in ways:
            try:
                return way.lower(texts, prompt or texts[0], tests, options)
            except (InputError, UnsupportedError, VerificationError) as error:
                progress.note(f"trying fixed lengths, since {str(error).splitlines()[0][:200]}")
        return last.lower(texts, prompt or texts[0], tests, options)

    def _ways(self, runner: Any) -> Iterator["_Way"]:
        target, most = self.target, self.max_context // 2
        fixed = self.chunk or min(_FIXED_CHUNK, most)
        if not target.reads_sizes(runner.kernels() if runner else None):
            yield _Way(self, [1], is_fed=False)
            return
        is_by_position = _Way(self, [1]).decoder.state.is_by_position
        room = self.max_context + fixed - 1
        if target.shares_processor and target.dynamic_shapes and is_by_position:
            yield _Way(self, range(1, (self.chunk or min(_CHUNK, most)) + 1))
        if target.enumerates_sizes:  # With one delegate, the target can hold the state itself.
            yield from [_Way(self, [1, fixed])] * is_by_position
        elif (
            is_by_position
            and not target.dynamic_shapes
            and room <= (position_limit(self.model) or room)
        ):
            # Each size would hold all weights again, and an NPU takes little longer for more rows.
            yield _Way(self, [fixed], is_padded=True)
        elif target.shares_processor:
            yield _Way(self, [1, fixed])
        yield _Way(self, [1])


@dataclass(frozen=True)
class _Way:
    """The sizes of the pieces that `forward` is compiled for."""

    job: LanguageModel
    sizes: Sequence[int]
    is_padded: bool = False
    is_fed: bool = True

    @functools.cached_property
    def decoder(self) -> CachedDecoder:
        job, chunk = self.job, max(self.sizes)
        room = job.max_context + (chunk - 1) * self.is_padded
        return CachedDecoder(job.model, room, max(chunk, 2), self.is_padded, self._encoded[0])

    @functools.cached_property
    def _encoded(self) -> list[tuple[Tensor, ...]]:
        with torch.no_grad():
            return [Encoder(self.job.model)(source) for source in self.job.sources] or [()]

    def lower(
        self,
        texts: Sequence[list[int]],
        prompt: list[int],
        tests: Sequence[list[int]],
        given: dict[str, Any],
    ) -> Lowered:
        job, calls, checked = self.job, self._calibration(texts), self._first_calls(prompt)
        if given.get("verify") is not False:
            require_librarys_scores(self.decoder, self._two_pieces(prompt), job.sources[:1])
        first_token = None if job.sources else job.first_token
        options: dict[str, Any] = given | {
            "target": job.target,
            "calibration": given.get("calibration") or calls,
            "test_data": [call for text in tests for call in self._passages(text)] or None,
            "verify": given.get("verify", True) and self._encoding[:1] + checked,
            "constant_methods": self._constants() | dict(given.get("constant_methods") or {}),
            "feeding": Feeding(job.max_context, self.is_padded, first_token)
            if self.is_fed
            else None,
            "runner": given.get("runner") or ("llm" if self._has_cache_kernels else None),
            "dynamic_shapes": self._shapes(),
        }
        if len(self.sizes) > 1 and not isinstance(self.sizes, range):
            options["buckets"] = {"tokens": self.sizes}
        # The first call of each method is its example.
        examples = dict(reversed(calls))
        models = {FORWARD: self.decoder, ENCODE: Encoder(job.model)}
        return lower(
            {name: x for name, x in models.items() if name in examples}, examples, **options
        )

    @property
    def _has_cache_kernels(self) -> bool:
        return self.job.cache_kernels and self.job.target.shares_processor

    @property
    def _encoding(self) -> list[Call]:
        return [(ENCODE, (source,)) for source in self.job.sources]

    def _shapes(self) -> dict[str, Any]:
        job, pieces = self.job, Dim("tokens", min=1, max=max(*self.sizes, 2))
        shapes: dict[str, Any] = {FORWARD: [{1: pieces} if len(self.sizes) > 1 else None, None]}
        if job.sources:
            is_text = not job.sources[0].is_floating_point()
            length = Dim("source", min=1, max=job.max_context) if is_text else None
            shapes[FORWARD].append(({2: length},) * len(self._encoded[0]))
            shapes[ENCODE] = [{1: length}]
        return {name: tuple(each) for name, each in shapes.items()}

    def _first_calls(self, text: list[int]) -> list[Call]:
        """A prompt and a few steps after it."""
        most = max(self.sizes)
        length = min(max(len(text) - _STEPS, 2), most) if isinstance(self.sizes, range) else most
        return self._calls(self._begun(_repeated(text, length + _STEPS))[: length + _STEPS], length)

    def _two_pieces(self, text: list[int]) -> list[Call]:
        """Some models take any call of several tokens for the start of a text."""
        length = min(max(self.sizes), _SHORT_PIECE, (self.job.max_context - 1) // 2)
        tokens = _repeated(text, 2 * length + 1)
        interface = Interface({1: FORWARD, length: FORWARD})
        return [(name, (*x, *self._encoded[0])) for name, x in interface.calls(tokens, 0)]

    def _passages(self, text: list[int], source: int = 0) -> list[Call]:
        """The calls that feed a text, from position 0 again whenever the context is full."""
        step = self.job.max_context - 1
        parts = (self._begun(text[at : at + step]) for at in range(0, len(text), step))
        return [call for part in parts for call in self._calls(part, len(part), source)]

    def _begun(self, text: list[int]) -> list[int]:
        first = self.job.first_token
        return text if first in (None, text[0]) else [first, *text]

    def _calibration(self, texts: Sequence[list[int]]) -> list[Call]:
        """The first call is the example, so it is of the usual length."""
        joined, chunk = [token for text in texts for token in text], max(self.sizes)
        is_any = isinstance(self.sizes, range) or self.is_padded
        calls = self._first_calls(joined)[: 1 if is_any else None]
        if self.job.target.schemes[0].activations:
            # The whole context is filled, so that no position is new to the ranges.
            whole = (self.job.max_context - _STEPS) // chunk * chunk
            calls += self._calls(_repeated(joined, whole + _STEPS), whole)
        for source, text in enumerate(texts):
            whole = len(text) if is_any else len(text) // chunk * chunk
            calls += self._passages(text[: whole + _STEPS], source % len(self._encoded))
        return calls + self._encoding

    def _calls(self, tokens: list[int], prompt: int, source: int = 0) -> list[Call]:
        interface = Interface(dict.fromkeys(self.sizes, FORWARD), self.is_padded)
        calls = list(interface.calls(tokens[:prompt], 0))
        for position in range(prompt, len(tokens)):
            calls += interface.calls([tokens[position]], position)
        return [(name, (*inputs, *self._encoded[source])) for name, inputs in calls]

    def _constants(self) -> dict[str, Any]:
        job, settings = self.job, self.job.model.generation_config
        ends = settings.eos_token_id
        constants = {
            MAX_CONTEXT: job.max_context,
            # With less, the stock runner takes the cache for a ring, and runs past its end.
            MAX_CHUNK: job.max_context,
            IS_DYNAMIC: self.is_fed,
            END_TOKENS: [ends] if isinstance(ends, int) else ends or None,
            "get_bos_id": settings.bos_token_id,
            "get_vocab_size": job.model.config.get_text_config(decoder=True).vocab_size,
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": self._has_cache_kernels,
        }
        return {name: value for name, value in constants.items() if value is not None}


def position_limit(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    found = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions")
    )
    return next((each for each in found if isinstance(each, int) and each > 0), None)


def usual_context(model: Any) -> int:
    return min(position_limit(model) or _USUAL_CONTEXT, _USUAL_CONTEXT)


def _repeated(tokens: list[int], length: int) -> list[int]:
    if not tokens:
        raise InputError("the text has no tokens")
    return (tokens * (length // len(tokens) + 1))[:length]
