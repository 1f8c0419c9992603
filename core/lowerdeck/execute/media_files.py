"""Reads images and sound for calibration, and makes a model's inputs of what a file holds."""

import functools
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError, first_line
from lowerdeck.ir.nodes import dtype_of, shape_of
from lowerdeck.util import files

SOUNDS = (".wav",)
# Pillow only recognizes these, or starts another program to read them.
_NOT_READ = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_ADVICE = "name a function that makes the model's inputs of it, with --preprocess FILE.py:FUNCTION"


@functools.cache
def image_suffixes() -> dict[str, str]:
    """The suffix of each kind of image that Pillow reads, with its format."""
    known = Image.registered_extensions().items()
    return {end: name for end, name in known if name in Image.OPEN and name not in _NOT_READ}


def read(path: Path) -> tuple[Any, ...]:
    """A PIL image, or a sound's samples and their rate. These are a preprocessor's arguments."""
    data, is_image = io.BytesIO(files.read_bytes(path)), path.suffix.lower() in image_suffixes()
    try:
        return (_image(data),) if is_image else _sound(data)
    except Exception as error:  # Decoders raise all sorts of things on a damaged file.
        kind = "an image" if is_image else "a WAV file of PCM or float samples"
        cause = first_line(error).partition(" <_io.")[0]
        raise InputError(f"{path} is truncated, or is not {kind} ({cause})") from None


def _image(data: io.BytesIO) -> Any:
    """Upright and in RGB, unless it has 16 or more bits of grey, as a depth map does."""
    image = ImageOps.exif_transpose(Image.open(data, formats=sorted({*image_suffixes().values()})))
    return image if image.mode.startswith(("I", "F")) else image.convert("RGB")


def _sound(data: io.BytesIO) -> tuple[Tensor, int]:
    """Float32 from -1 to 1, with a row for each channel."""
    from scipy.io import wavfile

    with warnings.catch_warnings(action="ignore"):  # It warns of each tag that it skips.
        rate, stored = wavfile.read(data)
    samples = stored.astype(np.float32)
    if stored.dtype.kind != "f":
        half = 2 ** (8 * stored.itemsize - 1)
        samples = (samples - half * (stored.dtype.kind == "u")) / half
    return torch.from_numpy(np.atleast_2d(samples.T).copy()), rate


def preprocessed(function: Callable[..., Any], arguments: Sequence[Any], path: Path) -> Any:
    """What the user's function gives, with tensors for its arrays."""
    try:
        with torch.no_grad():
            made = function(*arguments)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:
        raise InputError(
            f"the preprocess function raised {first_line(error)}, on {path}"
        ) from error
    made = dict(made) if isinstance(made, Mapping) else made
    made = pytree.tree_map_only(np.ndarray, lambda x: torch.from_numpy(x.copy()), made)
    if not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(made)):
        raise InputError(
            f"the preprocess function has to return tensors or arrays, and on {path} it returned "
            f"{type(made).__name__}"
        )
    return made


def as_it_is(content: Sequence[Any], inputs: Sequence[Node], path: Path) -> Tensor:
    """For a model that takes raw pixels or samples. Nothing is scaled or resized on a guess."""
    if len(inputs) != 1:
        raise InputError(f"{path} is one input, and the model takes {len(inputs)}: {_ADVICE}")
    shape, dtype = shape_of(inputs[0]), dtype_of(inputs[0])
    if path.suffix.lower() in image_suffixes():
        (image,) = content
        is_deep = image.mode != "RGB"
        pixels, grey = (torch.from_numpy(np.array(x)) for x in (image, image.convert("L")))
        grey = pixels if is_deep else grey
        layouts = [pixels, pixels.movedim(-1, 0)] * (not is_deep)
        layouts += [grey, grey[..., None], grey[None]]
        is_typed = dtype == pixels.dtype
    else:
        samples = content[0]
        layouts = [samples, *samples[: len(samples) == 1], samples.t()]
        is_typed = dtype.is_floating_point
    for layout in layouts if is_typed else ():
        if _fits(layout.shape, shape[1:]):
            return layout[None].contiguous()
        if _fits(layout.shape, shape):
            return layout.contiguous()
    found = f"{layouts[0].dtype}{list(layouts[0].shape)}"
    raise InputError(f"{path} holds {found}, and the model takes {dtype}{list(shape)}: {_ADVICE}")


def _fits(given: Sequence[int], wanted: Sequence[Any]) -> bool:
    pairs = zip(given, wanted, strict=False)
    return len(given) == len(wanted) and all(not isinstance(w, int) or g == w for g, w in pairs)


def mono(samples: Tensor, rate: int, wanted_rate: int) -> Any:
    """A sound's samples as one channel at another rate, in an array."""
    from scipy.signal import resample_poly

    return resample_poly(samples.mean(0).numpy(), wanted_rate, rate).astype(np.float32)
