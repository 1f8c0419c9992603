"""The blob that ExecuTorch's `EthosUBackend` reads: a run of named blocks, 16-byte aligned."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from lowerdeck.errors import InputError

BACKEND_ID = "EthosUBackend"
SCRATCH_REGION = 1
_HEADER = struct.Struct("<16sIB11x")  # name, length, whether the data is a named-data key
_PORT = struct.Struct("<9i")
_ALIGNMENT = 16
_FIRST, _LAST = "vela_bin_stream", "vela_end_stream"


@dataclass(frozen=True)
class Port:
    """Where an input or an output lies in the scratch buffer."""

    shape: tuple[int, ...]  # always six sizes
    element_size: int
    offset: int
    region: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_size


@dataclass(frozen=True)
class Blob:
    commands: bytes
    weights: bytes
    scratch_size: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def pack(self) -> bytes:
        blocks = {
            _FIRST: b"",
            "cmd_data": self.commands,
            "weight_data": self.weights,
            "scratch_size": struct.pack("<I", self.scratch_size),
            "inputs": _pack_ports(self.inputs),
            "outputs": _pack_ports(self.outputs),
            _LAST: b"",
        }
        return b"".join(
            part
            for name, data in blocks.items()
            for part in (
                _HEADER.pack(name.encode(), len(data), 0),
                data,
                bytes(-len(data) % _ALIGNMENT),
            )
        )

    @classmethod
    def unpack(cls, data: bytes) -> "Blob":
        try:
            blocks = _blocks(data)
            return cls(
                blocks["cmd_data"],
                blocks["weight_data"],
                struct.unpack("<I", blocks["scratch_size"])[0],
                _unpack_ports(blocks["inputs"]),
                _unpack_ports(blocks["outputs"]),
            )
        except (struct.error, KeyError):
            raise InputError("an Ethos-U delegate is truncated or corrupt") from None


def _blocks(data: bytes) -> dict[str, bytes]:
    blocks: dict[str, bytes] = {}
    position = 0
    while _LAST not in blocks:
        padded_name, length, external = _HEADER.unpack_from(data, position)
        name = padded_name.rstrip(b"\0").decode(errors="replace")
        if not blocks and name != _FIRST:
            raise KeyError(_FIRST)
        if external or name.startswith("persistent"):
            kind = "external" if external else "persistent"
            raise InputError(f"an Ethos-U delegate has {kind} data, which is not supported")
        position += _HEADER.size
        blocks[name] = data[position : position + length]
        position += length + -length % _ALIGNMENT
    return blocks


def _pack_ports(ports: Sequence[Port]) -> bytes:
    rows = (_PORT.pack(*port.shape, port.element_size, port.offset, port.region) for port in ports)
    return struct.pack("<i", len(ports)) + b"".join(rows)


def _unpack_ports(data: bytes) -> tuple[Port, ...]:
    return tuple(Port(row[:6], *row[6:]) for row in _PORT.iter_unpack(data[4:]))
