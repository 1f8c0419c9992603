"""`lowerdeck llm` and `lowerdeck generate`."""

import math
import time
from pathlib import Path
from typing import Annotated

import typer

from lowerdeck import registry
from lowerdeck.cli import loading
from lowerdeck.cli.flags import takes_flags
from lowerdeck.cli.lower import Lowering
from lowerdeck.cli.session import AsJson, Verbose, session, showing_wrong_report
from lowerdeck.errors import InputError
from lowerdeck.options import Options
from lowerdeck.util import files, progress

_TRANSFORMERS = registry.python_package("transformers", "llm")
_PROMPT = "The lighthouse keeper climbed the stairs each evening at six, and wrote in the log:"


@takes_flags
def llm(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL [TARGET OPTIONS]",
            help="A Hugging Face causal model: a name or a folder.",
        ),
    ],
    lowering: Lowering,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte to write.")],
    max_context: Annotated[int, typer.Option(help="Tokens that the cache holds.")] = 1024,
    chunk: Annotated[
        int | None, typer.Option(help="Tokens in one call: 128 on XNNPACK, and else 32.")
    ] = None,
    cache_kernels: Annotated[
        bool, typer.Option(help="On XNNPACK, use the llama:: kernels of ExecuTorch's LLM runners.")
    ] = True,
    prompt: Annotated[str, typer.Option(help="The text to verify on.")] = _PROMPT,
    calibration: Annotated[
        list[Path] | None, typer.Option(help="A text file. By default, the model writes its own.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Lower a language model with a static cache, and save it with its tokenizer."""
    with session(verbose) as out:
        _require_transformers()
        lowering.require_writable()
        target, flags = lowering.target, lowering.flags
        name, settings = loading.parsed(arguments, [target], flags)
        from lowerdeck.llm import hub
        from lowerdeck.llm.lowering import LanguageModel

        if ":" not in target and target in settings:
            sharing = registry.target_class(target).options_to_share_weights
            settings = {**settings, target: {**sharing, **settings[target]}}
        options = loading.load_options(settings, target, flags, _read_texts)
        job = LanguageModel(hub.load_model(name), options.target, max_context, chunk, cache_kernels)
        tokenizer = hub.load_tokenizer(name)
        save_tokenizer = hub.tokenizer_saver(tokenizer, files.beside(output, ".tokenizer"))
        lowering.require_writable()
        given = options.calibration if isinstance(options.calibration, list) else None
        texts = list(map(tokenizer.encode, given or [prompt]))
        if options.calibration is None and _wants_text(options):
            texts = job.own_texts(tokenizer)
        tests = [
            call for x in options.test_data or () for call in job.passages(tokenizer.encode(x))
        ]
        changed = {
            "verify": options.verify and job.first_calls(tokenizer.encode(prompt)),
            "calibration": None if given else options.calibration,
            "test_data": tests or None,
        }
        with showing_wrong_report(out, as_json):
            lowered = job.lower(*texts, **options.as_arguments(**changed))
        lowering.save(lowered)
        save_tokenizer()
        out.report(lowered.report, as_json)


def _wants_text(options: Options) -> bool:
    """Whether anything would be calibrated or measured on it."""
    scheme = options.target.schemes[0]
    is_judged = options.verify if options.min_snr_db is None else options.min_snr_db > -math.inf
    return bool(scheme.activations or (scheme.weights and (is_judged or options.recover)))


def _read_texts(paths: list[Path]) -> list[str]:
    return list(map(files.read_text, paths))


def generate(
    program: Annotated[Path, typer.Argument(help="A .pte from `lowerdeck llm`.")],
    prompt: Annotated[str, typer.Option(help="The text to continue, or to answer with --chat.")],
    tokenizer: Annotated[
        str | None,
        typer.Option(help="A folder, a tokenizer.json or a name. By default, the one beside it."),
    ] = None,
    chat: Annotated[bool, typer.Option(help="Put the prompt in the chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="At 0, the likeliest token.")] = 0.0,
    seed: int = 0,
    verbose: Verbose = False,
) -> None:
    """Stream a language model's text, and say how fast it came."""
    with session(verbose) as out:
        _require_transformers()
        data, beside = files.read_bytes(program), files.found_beside(program, ".tokenizer")
        if not (tokenizer or beside.is_dir()):
            raise InputError(f"there is no {beside}: give --tokenizer")
        from tokenizers.decoders import DecodeStream

        from lowerdeck.execute.loading import artifacts_folder, load, read_artifacts
        from lowerdeck.llm import hub
        from lowerdeck.llm.generation import Generator
        from lowerdeck.llm.own_text import encoded
        from lowerdeck.pte import Pte

        pte, words = Pte(data, str(program)), hub.load_tokenizer(tokenizer or str(beside))
        artifacts = read_artifacts(artifacts_folder(program))
        generator = Generator(pte, load(data, pte.needs, artifacts))
        if chat and not words.chat_template:
            raise InputError("--chat needs a tokenizer with a chat template, and this one has none")
        tokens, times = encoded(words, prompt, chat), [time.perf_counter()]
        stream = DecodeStream(tokens, skip_special_tokens=True)
        for token in generator.after(tokens, max_tokens, temperature, seed):
            times.append(time.perf_counter())
            out.text(stream.step(words.backend_tokenizer, token) or "", end="")
        out.text("")
        progress.note(_speeds(len(tokens), times))


def _require_transformers() -> None:
    if not _TRANSFORMERS.is_present():
        raise InputError(f"language models need transformers: {_TRANSFORMERS.install}")


def _speeds(prompt: int, times: list[float]) -> str:
    """`times` has the start, and then when each token came."""
    told = [f"{prompt} tokens of prompt", f"{len(times) - 1} generated"]
    for index, (count, span) in enumerate([(prompt, times[:2]), (len(times) - 2, times[1:])]):
        if len(span) > 1:
            told[index] += f", at {count / (span[-1] - span[0]):.1f} tokens per second"
    return "; ".join(told)
