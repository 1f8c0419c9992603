"""Arm's model converter, and the layer and driver that run its output on this machine's CPU."""

import importlib.resources
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from lowerdeck.errors import Refusal
from lowerdeck.registry import Requirement, python_package

_TIME_LIMIT = 1800.0
_DRIVER_FOLDER = Path(sys.prefix, "vulkan")


def _driver_files() -> list[Path]:
    return sorted(_DRIVER_FOLDER.glob("share/vulkan/icd.d/lvp_icd*.json"))


PACKAGES = [python_package(module, "vgf") for module in ("model_converter", "emulation_layer")]
DRIVER = Requirement(
    "a Vulkan driver to run VGF",
    f"micromamba create -p {shlex.quote(str(_DRIVER_FOLDER))} -c conda-forge mesa-lavapipe "
    "libvulkan-loader",
    _driver_files,
)


def layer_folder() -> Path:
    return Path(str(importlib.resources.files("emulation_layer")), "deploy")


def emulation_environment() -> dict[str, str]:
    """Libraries are looked up by the environment that a process started with."""
    layers = layer_folder()
    libraries = [layers / "lib", layers / "lib64", _DRIVER_FOLDER / "lib"]
    paths = [*map(str, libraries), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
        "VK_DRIVER_FILES": str(_driver_files()[0]),
        "VK_LAYER_PATH": str(layers / "share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
    }


def convert(graph: bytes) -> bytes:
    """A TOSA graph as a VGF file. Raises `Refusal` with the converter's own message."""
    program = importlib.resources.files("model_converter") / "binaries/bin/model-converter"
    with tempfile.TemporaryDirectory(prefix="lowerdeck-vgf-") as folder:
        source, result = Path(folder, "graph.tosa"), Path(folder, "graph.vgf")
        source.write_bytes(graph)
        command = [str(program), "--input", source.name, "--output", result.name]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_TIME_LIMIT)
        except subprocess.TimeoutExpired:
            raise Refusal(f"the model converter did not finish within {_TIME_LIMIT:g} s") from None
        if done.returncode:
            printed = done.stderr.decode(errors="replace").strip().partition("\n")[0][:400]
            raise Refusal(f"the model converter rejects it: {printed or done.returncode}")
        return result.read_bytes()
