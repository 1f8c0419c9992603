"""Rewrites a tokenizer.json for ExecuTorch's own reader of that format, which has fewer steps."""

import json
import tempfile
from pathlib import Path
from typing import Any

from lowerdeck.errors import ExecutionError
from lowerdeck.execute.stock import native_errors

FILE = Path("tokenizer.json")
_SAMPLES = (
    "The café's naïve owner, Zoë, paid 1,250.75 € in 2024.",
    " Two  spaces,\ta tab,\nand\n\nsome lines: def f(x): return x ** 2",
    "Привет, 世界! 🙂",
)


def for_stock_runner(tokenizer: Any, original: bytes) -> tuple[bytes, str | None]:
    """The file to save, and why the stock runner cannot use it, if it cannot."""
    from pytorch_tokenizers import CppHFTokenizer

    rewritten = json.dumps(_simplified(json.loads(original)), ensure_ascii=False).encode()
    theirs = CppHFTokenizer()
    try:
        with tempfile.NamedTemporaryFile(suffix=".json") as file, native_errors("load", quiet=True):
            file.write(rewritten)
            file.flush()
            theirs.load(file.name)
            for text in _SAMPLES:
                wanted = tokenizer.encode(text, add_special_tokens=False)
                # Characters that a vocabulary lacks say nothing of the steps.
                is_covered = tokenizer.decode(wanted).strip() == text.strip()
                if is_covered and theirs.encode(text, 0, 0) != wanted:
                    return original, f"it gives other tokens for {text!r}"
    except ExecutionError as error:
        return original, str(error).rpartition("] ")[2]
    return rewritten, None


def first_token(tokenizer: Any) -> int | None:
    """The token that it puts before every text. The stock runner leaves that out by default."""
    with_it, without = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
    return with_it[0] if with_it[1 : 1 + len(without)] == without != with_it else None


def _simplified(spec: dict[str, Any]) -> dict[str, Any]:
    # Its NFC drops accents, and ordinary text is in that form already.
    normalizers = [x for x in _steps(spec, "normalizer", "normalizers") if x["type"] != "NFC"]
    splitters = _steps(spec, "pre_tokenizer", "pretokenizers")
    for each in [x for x in splitters if x["type"] == "Metaspace"]:
        splitters.remove(each)
        normalizers.append(_replace({"String": " "}, mark := each["replacement"]))
        if each.get("prepend_scheme", "always") != "never":
            normalizers += [
                {"type": "Prepend", "prepend": mark},
                _replace({"Regex": f"^{mark * 2}"}, mark),
            ]
        if each.get("split", True):
            pattern = {"Regex": f"{mark}[^{mark}]*"}
            splitters.append(
                {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
            )
    # It decodes one token at a time, so stripping a text's first space would join all words.
    decoders = [
        _replace({"String": each["replacement"]}, " ") if each["type"] == "Metaspace" else each
        for each in _steps(spec, "decoder", "decoders")
        if each["type"] != "Strip"
    ]
    return spec | {
        "normalizer": _in_turn(normalizers, "normalizers"),
        "pre_tokenizer": _in_turn(splitters, "pretokenizers"),
        "decoder": _in_turn(decoders, "decoders"),
    }


def _steps(spec: dict[str, Any], part: str, field: str) -> list[Any]:
    found = spec.get(part)
    if found and found["type"] == "Sequence":
        return [step for each in found[field] for step in _steps({part: each}, part, field)]
    return [found] * bool(found)


def _in_turn(steps: list[Any], field: str) -> Any:
    return {"type": "Sequence", field: steps} if len(steps) > 1 else next(iter(steps), None)


def _replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}
