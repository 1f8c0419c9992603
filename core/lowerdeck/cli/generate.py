"""`lowerdeck generate`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from lowerdeck.cli.llm import require_transformers
from lowerdeck.cli.session import Output, Verbose, session
from lowerdeck.errors import InputError
from lowerdeck.util import files, progress


def generate(
    program: Annotated[Path, typer.Argument(help="A .pte from `lowerdeck llm`.")],
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="The text to continue or to answer. With --chat, one for each turn."),
    ] = None,
    audio: Annotated[Path | None, typer.Option(help="A WAV file to transcribe.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(help="A folder, a tokenizer.json or a name. By default, the one beside it."),
    ] = None,
    chat: Annotated[
        bool,
        typer.Option(help="Use the chat template. With no prompt, each line of input is a turn."),
    ] = False,
    system: Annotated[str | None, typer.Option(help="The system prompt of a chat.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 128,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="At 0, the likeliest token.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Draw among so many tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Draw among tokens of this much probability.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(min=0.01, help="Over 1, tokens so far get less likely.")
    ] = None,
    seed: int = 0,
    verbose: Verbose = False,
) -> None:
    """Stream a language model's text, and say how fast it came."""
    with session(verbose) as out:
        require_transformers()
        data, beside = files.read_bytes(program), files.found_beside(program, ".tokenizer")
        if not (tokenizer or beside.is_dir()):
            raise InputError(f"there is no {beside}: give --tokenizer")
        if not chat and (system or len(prompt or ()) + bool(audio) != 1):
            raise InputError(
                "give one --prompt or --audio, or --chat for turns and a system prompt"
            )
        import torch
        from transformers import GenerationConfig

        from lowerdeck.execute.loading import artifacts_folder, load, read_artifacts
        from lowerdeck.llm import sources
        from lowerdeck.llm.generation import Generator, Sampling
        from lowerdeck.llm.own_text import as_turns
        from lowerdeck.llm.tokenizer_folder import load_tokenizer
        from lowerdeck.pte import Pte

        pte, words = Pte(data, str(program)), load_tokenizer(tokenizer or str(beside))
        generator = Generator(pte, load(data, pte.needs, read_artifacts(artifacts_folder(program))))
        has_settings = (beside / "generation_config.json").is_file()
        settings = GenerationConfig.from_pretrained(beside) if has_settings else GenerationConfig()
        chosen = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        sampling = Sampling.of(settings, chat, repetition_penalty=repetition_penalty, **chosen)

        def answer(tokens: list[int]) -> str:
            return _streamed(
                out, words, tokens, generator.after(tokens, max_tokens, sampling, seed)
            )

        hears = (beside / "preprocessor_config.json").is_file()
        if bool(audio) != hears:
            raise InputError(
                "the model is for speech, so give --audio"
                if hears
                else "the model takes no --audio"
            )
        if chat and not words.chat_template:
            raise InputError("--chat needs a tokenizer with a chat template, and this one has none")
        if chat:
            turns = [{"role": "system", "content": system}] if system else []
            for text in prompt or filter(None, map(str.strip, sys.stdin)):
                turns.append({"role": "user", "content": text})
                turns.append({"role": "assistant", "content": answer(as_turns(words, turns))})
        elif generator.has_encoder:
            if audio:
                generator.encode(sources.heard(sources.load_listener(str(beside)), audio))
            else:
                generator.encode(torch.tensor([words.encode(*prompt or ())]))
            answer(generator.opening(settings))
        else:
            answer(words.encode((prompt or [""])[0]))


def _streamed(out: Output, words: Any, prompt: list[int], tokens: Iterator[int]) -> str:
    from tokenizers.decoders import DecodeStream

    stream, pieces, times = (
        DecodeStream(prompt, skip_special_tokens=True),
        [],
        [time.perf_counter()],
    )
    for token in tokens:
        times.append(time.perf_counter())
        pieces.append(stream.step(words.backend_tokenizer, token) or "")
        out.text(pieces[-1], end="")
    out.text("")
    progress.note(_speeds(len(prompt), times))
    return "".join(pieces)


def _speeds(prompt: int, times: list[float]) -> str:
    """`times` has the start, and then when each token came."""
    told = [f"{prompt} tokens of prompt", f"{len(times) - 1} generated"]
    for index, (count, span) in enumerate([(prompt, times[:2]), (len(times) - 2, times[1:])]):
        if len(span) > 1:
            told[index] += f", at {count / (span[-1] - span[0]):.1f} tokens per second"
    return "; ".join(told)
