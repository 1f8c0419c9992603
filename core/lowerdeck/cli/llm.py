"""`lowerdeck llm`."""

import math
from dataclasses import replace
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
from lowerdeck.util import files

_TRANSFORMERS = registry.python_package("transformers", "llm")
_ANSWER = 32
_PROMPT = "The lighthouse keeper climbed the stairs each evening at six, and wrote in the log:"


@takes_flags
def llm(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL [TARGET OPTIONS]",
            help="A Hugging Face causal model or encoder-decoder: a name or a folder.",
        ),
    ],
    lowering: Lowering,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte to write.")],
    max_context: Annotated[
        int | None,
        typer.Option(help="Tokens that the cache holds: 1,024, or all that the model takes."),
    ] = None,
    chunk: Annotated[
        int | None,
        typer.Option(help="Tokens in one piece of a prompt: 128 on XNNPACK, and else 32."),
    ] = None,
    cache_kernels: Annotated[
        bool, typer.Option(help="On XNNPACK, use the llama:: kernels of ExecuTorch's LLM runners.")
    ] = True,
    prompt: Annotated[str, typer.Option(help="The text to verify on.")] = _PROMPT,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(
            help="A text file, or WAV files for speech. By default, the model writes its own text."
        ),
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Lower a language model with a static cache, and save it with its tokenizer."""
    with session(verbose) as out:
        require_transformers()
        lowering.require_writable()
        target, flags = lowering.target, lowering.flags
        name, settings = loading.parsed(arguments, [target], flags)
        name = name.removeprefix("hf:")
        from lowerdeck.hub.checkpoints import load_language_model
        from lowerdeck.llm import own_text, sources, stock_tokenizer, tokenizer_folder
        from lowerdeck.llm.lowering import LanguageModel, usual_context

        options = loading.load_options(settings, target, flags, list)
        model = load_language_model(name, flags.revision)
        tokenizer = tokenizer_folder.load_tokenizer(name, flags.revision)
        context, parts = max_context or usual_context(model), [tokenizer]
        given = options.calibration if isinstance(options.calibration, list) else []
        files.keep(*given)
        wants_text = options.calibration is None and _wants_text(options)
        job = LanguageModel(model, options.target, context, chunk, cache_kernels)
        if not model.config.is_encoder_decoder:
            job = replace(job, first_token=stock_tokenizer.first_token(tokenizer))
            texts = [tokenizer.encode(x) for x in [*map(files.read_text, given)] or [prompt]]
            texts = job.own_texts(tokenizer) if wants_text else texts
            checked = tokenizer.encode(prompt)
        else:
            if options.test_data:
                raise InputError("--test-data is for causal models")
            if model.main_input_name == "input_ids":
                found = sources.texts_to_lower_with(tokenizer, given, context)
            else:
                parts.append(sources.load_listener(name, flags.revision))
                found = sources.sounds_to_lower_with(parts[-1], given)
                if options.target.schemes[0].activations and not given:
                    raise InputError("the target needs calibration data: give some WAV files")
            job = replace(job, sources=found if given or wants_text else found[:1])
            checked, *_ = texts = own_text.own_answers(
                model, job.sources, min(_ANSWER, context // 2)
            )
        contents, problem = tokenizer_folder.files_of(*parts), None
        contents[Path("generation_config.json")] = model.generation_config.to_json_string().encode()
        if stock_tokenizer.FILE in contents and not job.sources:
            original = contents[stock_tokenizer.FILE]
            contents[stock_tokenizer.FILE], problem = stock_tokenizer.for_stock_runner(
                tokenizer, original
            )
        save_tokenizer = tokenizer_folder.saver(contents, files.beside(output, ".tokenizer"))
        lowering.require_writable()
        tests = [tokenizer.encode(files.read_text(path)) for path in options.test_data or ()]
        chosen = options.as_arguments(calibration=None if given else options.calibration)
        with showing_wrong_report(out, as_json):
            lowered = job.lower(*texts, prompt=checked, tests=tests, **chosen)
            lowering.check_on_device(lowered)
        if problem:
            lowered.report.warnings.append(
                f"ExecuTorch's own runner cannot use the tokenizer: {problem}"
            )
        lowering.save(lowered)
        save_tokenizer()
        out.report(lowered.report, as_json)


def _wants_text(options: Options) -> bool:
    """Whether anything would be calibrated or measured on it."""
    scheme = options.target.schemes[0]
    is_judged = options.verify if options.min_snr_db is None else options.min_snr_db > -math.inf
    return bool(scheme.activations or (scheme.weights and (is_judged or options.recover)))


def require_transformers() -> None:
    if not _TRANSFORMERS.is_present():
        raise InputError(f"models from Hugging Face need transformers: {_TRANSFORMERS.install}")
