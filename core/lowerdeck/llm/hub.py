"""Loads models and tokenizers from a folder, or by name from Hugging Face."""

import tempfile
from pathlib import Path
from typing import Any

import transformers

from lowerdeck.errors import InputError, first_line


def load_model(name: str) -> Any:
    """In fp32, as lowering would compute it. Code from the model's repository is never run."""
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="float32", trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {name} as a causal model: {first_line(error)}") from error


def load_tokenizer(name: str) -> Any:
    """`name` may also be a tokenizer.json."""
    try:
        if Path(name).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # For a malformed file, the library raises a bare `Exception`.
        raise InputError(f"cannot load a tokenizer from {name}: {first_line(error)}") from error


def tokenizer_files(tokenizer: Any) -> dict[Path, bytes]:
    """By their paths within a folder."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        found = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in found}
