"""Has a language model write the text that it is calibrated on."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.util import progress

# These only start it off in different directions. A chat model is asked the questions.
OPENINGS = (
    "How do a bicycle's gears work?",
    "The committee's report, published on Tuesday,",
    "## Installation",
    "What should I cook with rice, eggs and spinach?",
    "She had not expected the train to stop, and",
    "def merge(",
    "In medicine, the term",
    "Abstract. We show that",
    "Why did the Roman Empire fall?",
    "A variable is declared when",
    "Q: A shop sells 3 pens for $4.",
    "Terms and conditions: 1.",
    "Top ten places to",
    "My laptop will not start. What can I try?",
    "The river rises in the",
    "If an error occurs while the",
)


def own_texts(model: Any, tokenizer: Any, length: int, most: int) -> list[list[int]]:
    """The tokens of one passage for each opening, which the model continues at random.

    A passage has up to `length` tokens, and the model takes `most` positions.
    """
    progress.announce("write text to calibrate on")
    chats = bool(tokenizer.chat_template)
    prompts = [encoded(tokenizer, x, chats and x.endswith("?")) for x in OPENINGS]
    prompts = [each[: length - 1] for each in prompts]
    width = max(map(len, prompts))
    # All are written at once, padded on the left.
    tokens = torch.tensor([each[:1] * (width - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        written = model.generate(
            tokens,
            attention_mask=mask,
            max_new_tokens=min(length - min(map(len, prompts)), most - width),
            do_sample=True,
            temperature=1.0,
            top_k=200,
            top_p=1.0,
            num_beams=1,
            eos_token_id=[],  # Past an answer's end, it goes on to the next turn.
            pad_token_id=0,
        )
    return [(a + b[width:].tolist())[:length] for a, b in zip(prompts, written, strict=True)]


@torch.no_grad()
def own_answers(model: Any, sources: Sequence[torch.Tensor], length: int) -> list[list[int]]:
    """The tokens that an encoder-decoder's decoder is fed for each source."""
    start = model.generation_config.decoder_start_token_id or 0
    answers = (model.generate(each, max_new_tokens=length)[0].tolist() for each in sources)
    return [each if each[:1] == [start] else [start, *each] for each in answers]


def encoded(tokenizer: Any, prompt: str, as_chat: bool) -> list[int]:
    return (
        as_turns(tokenizer, [{"role": "user", "content": prompt}])
        if as_chat
        else tokenizer.encode(prompt)
    )


def as_turns(tokenizer: Any, turns: list[dict[str, str]]) -> list[int]:
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
