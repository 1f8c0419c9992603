"""Loads models and tokenizers from a folder, or by name from Hugging Face."""

import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import transformers

from lowerdeck.errors import InputError, first_line
from lowerdeck.util import files
from lowerdeck.util.own_files import OwnFiles

_CHECKPOINT = ("[!.]*.json", "*.safetensors", "pytorch_model*.bin")
_NAMES_SHOWN = 8
_SECONDS_TO_SAVE = 60
# Old checkpoints also hold masks and tables that the model now computes, such as `attn.bias`.
_LEARNED = re.compile(r"(?<!\.attn)(?<!\.attention)\.(weight|bias|\w*scales?(_inv)?)$")


def load_model(name: str) -> Any:
    """In fp32, as lowering would compute it. Code from the model's repository is never run."""
    files.keep(*(path for pattern in _CHECKPOINT for path in Path(name).glob(pattern)))
    try:
        _require_unquantized(transformers.PretrainedConfig.get_config_dict(name)[0])
        found: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype="float32",
            trust_remote_code=False,
            use_kernels=False,  # They are code from the hub, and would replace its layers.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they can be named
        )
    except Exception as error:  # Each format of weights has a reader with errors of its own.
        cause = error if isinstance(error, InputError) else _damaged_file(Path(name))
        cause = cause or first_line(error)
        raise InputError(f"cannot load {name} as a causal model: {cause}") from error
    model, loaded = found
    _require_all_weights(name, model, loaded)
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


def _require_all_weights(name: str, model: Any, loaded: Mapping[str, Any]) -> None:
    """The library fills what a checkpoint lacks with random numbers. Tied weights do not count."""
    kind = type(model).__name__
    if missing := loaded["missing_keys"]:
        raise InputError(f"{name} lacks weights that {kind} needs: {_some(missing)}")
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


def load_tokenizer(name: str) -> Any:
    """`name` may also be a tokenizer.json."""
    try:
        if Path(name).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # For a malformed file, the library raises a bare `Exception`.
        raise InputError(f"cannot load a tokenizer from {name}: {first_line(error)}") from error


def tokenizer_saver(tokenizer: Any, folder: Path) -> Callable[[], None]:
    """A function that saves the tokenizer. It is refused now if that would lose a user's file."""
    contents = {folder / path: data for path, data in _files_of(tokenizer).items()}
    own = OwnFiles(folder, "tokenizer", _saved_with_program(folder).__contains__)
    own.require_replaceable(contents)
    # What another tokenizer left, such as its chat template, would be loaded with this one.
    return lambda: own.write(contents, prune=True)


def _saved_with_program(folder: Path) -> set[Path]:
    """Earlier releases kept no record, and wrote these files at once, just before the program."""
    first, program = folder / "tokenizer_config.json", folder.with_suffix(".pte")
    if not (first.is_file() and program.is_file()):
        return set()
    times = {path: path.stat().st_mtime for path in folder.rglob("*") if path.is_file()}
    end = program.stat().st_mtime
    return {
        path
        for path, time in times.items()
        if abs(time - times[first]) < 1 and end - _SECONDS_TO_SAVE < time <= end
    }


def _files_of(tokenizer: Any) -> dict[Path, bytes]:
    """By their paths within a folder."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        found = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in found}
