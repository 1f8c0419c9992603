"""Has coremltools optimize and package a MIL program, and writes and reads the delegate's blob.

The blob is a flattened folder that holds model.mlpackage and metadata.json.
"""

import hashlib
import json
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from executorch.backends.apple.coreml import executorchcoreml

from lowerdeck.errors import ExecutionError, MissingExecutor, Refusal, first_line, require
from lowerdeck.target import Delegate
from lowerdeck_coreml import DELEGATE_ID
from lowerdeck_coreml.limits import Settings
from lowerdeck_coreml.vendor import PASS_REGISTRY, ct, load_program, mil, quiet, to_spec

_PACKAGE, _METADATA = "model.mlpackage", "metadata.json"
# A model that methods share is among the named data, and each blob is only a reference to it.
_REFERENCE = b"CMJR"
# Most of the default pipeline looks for patterns that a canonical graph no longer has. Some of it
# is also unsafe: noop_elimination turns x // 1.0 into x, fuse_pow2_sqrt turns sqrt(x ** 2) into x,
# and fuse_pad_conv can move a reflection to axes that Core ML does not reflect.
_PASSES = (
    "common::merge_consecutive_reshapes",
    "common::merge_consecutive_transposes",
    "common::fuse_transpose_matmul",
    "common::add_conv_transpose_output_shape",
    "common::const_elimination",
    "common::const_deduplication",
    "common::canonicalize_inplace_pattern",
    "common::prefer_state_in_downstream",
    "common::dead_code_elimination",
    "common::dedup_op_and_var_names",
    "nn_backend::handle_unused_inputs",
)
# Each pass walks the whole program, so these run only if it has the op that they look for.
_LOOKS_FOR = {
    "common::merge_consecutive_reshapes": "reshape",
    "common::merge_consecutive_transposes": "transpose",
    "common::fuse_transpose_matmul": "matmul",
    "common::add_conv_transpose_output_shape": "conv_transpose",
    "common::canonicalize_inplace_pattern": "coreml_update_state",
    "common::prefer_state_in_downstream": "coreml_update_state",
}


@dataclass(frozen=True)
class SavedModel:
    """A blob's MIL function, with its inputs' descriptions and outputs' names in calling order."""

    function: Any
    inputs: list[Any]
    outputs: list[str]


def to_delegates(functions: Mapping[str, Any], settings: Settings) -> list[Delegate]:
    """One for each method's MIL function. Several go in one package, with each weight once."""
    shares, program = len(functions) > 1, mil.Program()
    for method, function in functions.items():
        is_name = method.isidentifier() and method.isascii()
        require(is_name or not shares, f"{method!r} is not a name for a Core ML function")
        program.add_function(method if shares else "main", function)
    program.default_function_name = next(iter(program.functions))
    program.export_as_multifunction = shares
    stem = "-".join(method if method.isidentifier() else "method" for method in functions)
    contents, identifier, artifacts = _package(program, stem, settings)
    specs = {"compute_units": settings.compute_units.encode()}
    delegates = []
    for name, function in program.functions.items():
        reference = {"version": 1, "key": identifier, "functionName": name}
        blob = _REFERENCE + json.dumps(reference).encode() if shares else contents
        data, cost = {identifier: contents} if shares else {}, {"mil_ops": count_ops(function)}
        delegates.append(Delegate(DELEGATE_ID, blob, specs, data, cost, artifacts))
    return delegates


def _package(program: Any, stem: str, settings: Settings) -> tuple[bytes, str, dict[str, bytes]]:
    """The flattened folder, its identifier, and the files for Xcode if they are wanted."""
    with tempfile.TemporaryDirectory() as scratch:
        weights, folder = Path(scratch, "weights"), Path(scratch, "lowered_module")
        weights.mkdir()
        folder.mkdir()
        spec = _optimized_spec(program, weights, settings)
        with quiet():
            ct.utils.save_spec(spec, str(folder / _PACKAGE), weights_dir=str(weights))
        _make_repeatable(folder / _PACKAGE, spec)
        # The runtime caches compiled models by identifier, so it must follow the contents.
        digest = xxhash.xxh3_128(spec.SerializeToString(deterministic=True))
        for path in sorted(weights.iterdir()):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        identifier = f"executorch_{digest.hexdigest()}"
        methods = {each.name: _edge_names(each) for each in spec.description.functions}
        metadata = {"methods": methods} if methods else _edge_names(spec.description)
        (folder / _METADATA).write_text(json.dumps({**metadata, "identifier": identifier}))
        name = f"{stem}-{digest.hexdigest()[:12]}"
        artifacts = {
            f"{name}.mlpackage/{path.relative_to(folder / _PACKAGE).as_posix()}": path.read_bytes()
            for path in (folder / _PACKAGE).rglob("*")
            if settings.mlpackages and path.is_file()
        }
        return executorchcoreml.flatten_directory_contents(str(folder)), identifier, artifacts


def _edge_names(description: Any) -> dict[str, list[str]]:
    return {
        "inputNames": [feature.name for feature in description.input],
        "outputNames": [feature.name for feature in description.output],
    }


def _name_weights_by_content(program: Any) -> None:
    """coremltools writes constants of one `weight_id` once, for all functions."""
    for function in program.functions.values():
        for op in function.operations:
            if op.op_type == "const" and isinstance(data := op.outputs[0].val, np.ndarray):
                digest = xxhash.xxh3_128_hexdigest(np.ascontiguousarray(data).data)
                op.weight_id = f"{data.dtype}{data.shape}{digest}"


def _make_repeatable(package: Path, spec: Any) -> None:
    """coremltools writes a protobuf's maps in any order, and names a package's items at random."""
    next(package.rglob("*.mlmodel")).write_bytes(spec.SerializeToString(deterministic=True))
    text = (package / "Manifest.json").read_text()
    for name, item in json.loads(text)["itemInfoEntries"].items():
        text = text.replace(name, str(uuid.uuid5(uuid.NAMESPACE_URL, item["path"])))
    (package / "Manifest.json").write_text(json.dumps(json.loads(text), indent=4, sort_keys=True))


def count_ops(function: Any) -> int:
    """The ops that do work when the model runs."""
    return sum(not op.op_type.startswith("const") for op in function.operations)


def _optimized_spec(program: Any, weights: Path, settings: Settings) -> Any:
    try:
        with quiet():
            present = {op.op_type for each in program.functions.values() for op in each.operations}
            for name in _PASSES:
                if name not in _LOOKS_FOR or _LOOKS_FOR[name] in present:
                    PASS_REGISTRY[name](program)
            if program.export_as_multifunction:
                _name_weights_by_content(program)
            program._check_early_error_out_for_invalid_program()
            version = ct.target[f"iOS{settings.ios}"].value
            spec = to_spec(
                program, str(weights), specification_version=version, convert_to="mlprogram"
            )
    except OSError:
        raise
    except Exception as error:
        raise Refusal(f"coremltools rejects it: {first_line(error)}") from error
    for each in spec.description.functions or [spec.description]:
        names = [feature.name for feature in (*each.input, *each.output)]
        require(len(set(names)) == len(names), "coremltools merges two of its inputs and outputs")
    return spec


def load_model(blob: bytes, named_data: Mapping[str, bytes]) -> SavedModel:
    """Read a blob back, ours or the stock flow's. coremltools checks every op again."""
    try:
        with tempfile.TemporaryDirectory() as scratch, quiet():
            reference = json.loads(blob[len(_REFERENCE) :]) if blob.startswith(_REFERENCE) else {}
            contents = named_data[reference["key"]] if reference else blob
            executorchcoreml.unflatten_directory_contents(contents, scratch)
            metadata = next(Path(scratch).rglob(_METADATA))
            if not (metadata.parent / _PACKAGE).is_dir():
                raise MissingExecutor("a compiled Core ML model runs on macOS only")
            return _read(metadata, reference.get("functionName"))
    except ExecutionError:
        raise
    except Exception as error:
        message = f"the Core ML model cannot be read: {first_line(error)}"
        raise ExecutionError(message, "load") from error


def _read(metadata: Path, function: str | None) -> SavedModel:
    package = metadata.parent / _PACKAGE
    spec = ct.utils.load_spec(str(package))
    weights = package / "Data" / "com.apple.CoreML" / "weights"
    program = load_program(spec, spec.specificationVersion, str(weights))
    names, description = json.loads(metadata.read_text()), spec.description
    if "methods" in names:
        names = names["methods"][function]
        description = next(each for each in description.functions if each.name == function)
    features = {feature.name: feature for feature in description.input}
    return SavedModel(
        program.functions[getattr(description, "name", "main")],
        [features[name] for name in names["inputNames"]],
        names["outputNames"],
    )
