"""Has a language model write the text that it is calibrated on."""

from typing import Any

import torch

from lowerdeck.util import progress

# These only start it off in different directions. A chat model is asked the questions.
_OPENINGS = (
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
    prompts = [encoded(tokenizer, x, chats and x.endswith("?")) for x in _OPENINGS]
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


def encoded(tokenizer: Any, prompt: str, as_chat: bool) -> list[int]:
    if not as_chat:
        return tokenizer.encode(prompt)
    turns = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
