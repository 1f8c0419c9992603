"""Loads a transformers checkpoint whole, from a folder or by name. Its own code is never run."""

import contextlib
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import transformers
from huggingface_hub import errors

from lowerdeck.errors import InputError, first_line
from lowerdeck.util import files

_CHECKPOINT = ("[!.]*.json", "*.safetensors", "pytorch_model*.bin")
_NAMES_SHOWN = 8
_ADVICE: dict[Any, str] = {
    errors.GatedRepoError: "it is gated: accept its terms on its page, and run `hf auth login`",
    errors.RevisionNotFoundError: "it has no such revision",
    (errors.RepositoryNotFoundError, errors.HFValidationError): (
        "it is neither a folder nor a public model: check the name, or run `hf auth login`"
    ),
}
# Old checkpoints also hold masks and tables that the model now computes, such as `attn.bias`.
_LEARNED = re.compile(r"(?<!\.attn)(?<!\.attention)\.(weight|bias|\w*scales?(_inv)?)$")


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Says why a checkpoint does not load, and what to do."""
    try:
        yield
    except Exception as error:  # Each format of weights has a reader with errors of its own.
        cause = error if isinstance(error, InputError) else _damaged_file(Path(name))
        raise InputError(
            f"cannot load {name}: {cause or _advice(error) or first_line(error)}"
        ) from error


def _advice(error: BaseException | None) -> str | None:
    """The libraries wrap the hub's own errors."""
    while error:
        for kind, advice in _ADVICE.items():
            if isinstance(error, kind):
                return advice
        if "trust_remote_code" in str(error):
            return (
                "it needs code from its own repository, which is never run: write a file.py for it"
            )
        error = error.__cause__ or error.__context__
    return None


def load_config(name: str, revision: str | None = None) -> Any:
    with loading(name):
        _require_unquantized(
            transformers.PretrainedConfig.get_config_dict(name, revision=revision)[0]
        )
        return transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )


def load_model(
    name: str, kind: str, revision: str | None = None, **options: Any
) -> tuple[Any, set[str]]:
    """The model in fp32, and the weights that it lacks. `kind` names one of the auto classes."""
    keep_files(name)
    load_config(name, revision)
    with loading(name):
        model, loaded = getattr(transformers, kind).from_pretrained(
            name,
            revision=revision,
            dtype="float32",
            trust_remote_code=False,
            use_kernels=False,  # They are code from the hub, and would replace its layers.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they can be named
            **options,
        )
    _require_whole(name, model, loaded)
    return model, set(loaded["missing_keys"])


def keep_files(name: str) -> None:
    """A checkpoint in a folder is an input, which no output may replace."""
    files.keep(*(path for pattern in _CHECKPOINT for path in Path(name).glob(pattern)))


def require_weights(name: str, model: Any, missing: Collection[str]) -> None:
    """The library fills what a checkpoint lacks with random numbers. Tied weights do not count."""
    if missing:
        raise InputError(
            f"{name} lacks weights that {type(model).__name__} needs: {_some(missing)}"
        )


def load_language_model(name: str, revision: str | None = None) -> Any:
    config = load_config(name, revision)
    is_speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    kind = "SpeechSeq2Seq" if is_speech else "Seq2SeqLM"
    kind = kind if getattr(config, "is_encoder_decoder", False) else "CausalLM"
    model, missing = load_model(name, f"AutoModelFor{kind}", revision)
    require_weights(name, model, missing)
    return model


def _require_unquantized(config: Mapping[str, Any]) -> None:
    parts = (config, config.get("text_config") or {})
    for settings in filter(None, (each.get("quantization_config") for each in parts)):
        method = settings.get("quant_method", "a method that it does not name")
        # torchao's tensors are the only quantized ones that lowering reads.
        if method != "torchao":
            raise InputError(
                f"it is quantized with {method}, which cannot be lowered: give the float "
                "model that it was made from, and a target that quantizes, such as xnnpack-8da4w"
            )


def _damaged_file(folder: Path) -> str | None:
    for path in sorted(folder.glob("*.safetensors")):
        try:
            safetensors.safe_open(path, "pt")
        except (safetensors.SafetensorError, OSError) as error:
            return f"{path.name} is truncated or damaged ({first_line(error)})"
    for path in sorted(folder.glob("pytorch_model*.bin")):
        if not zipfile.is_zipfile(path):
            return f"{path.name} is truncated or damaged"
    return None


def _require_whole(name: str, model: Any, loaded: Mapping[str, Any]) -> None:
    if mismatched := loaded["mismatched_keys"]:
        told = (f"{key} is {list(found)}, not {list(wanted)}" for key, found, wanted in mismatched)
        raise InputError(f"{name} has weights that do not fit its config.json: {_some(told)}")
    # Another task's head may be left over, but not a part of the layers that are lowered.
    body = tuple(
        f"{prefix}{child}."
        for child, _ in model.base_model.named_children()
        for prefix in ("", f"{model.base_model_prefix}.")
    )
    inside = (key for key in loaded["unexpected_keys"] if key.startswith(body))
    if unused := [key for key in inside if _LEARNED.search(key)]:
        raise InputError(
            f"{name} has weights that its config.json leaves no place for: {_some(unused)}"
        )


def _some(items: Iterable[str]) -> str:
    found = sorted(items)
    more = f" and {len(found) - _NAMES_SHOWN} more" * (len(found) > _NAMES_SHOWN)
    return ", ".join(found[:_NAMES_SHOWN]) + more
