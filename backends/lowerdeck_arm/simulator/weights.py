"""Turns Vela's compressed weight streams back into kernels.

A stream holds the weights in the order in which the multipliers take them: block by block of
channels, and with zeros wherever a block is larger than what is left of the kernel.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from ethosu import mlw_codec

from lowerdeck_arm.simulator.registers import Fault, signed

_NO_TAP = -1
_SUBKERNEL = 8  # a kernel is taken in parts that span at most this many pixels each way
_CHANNELS_PER_DECODER = 4
_FAST_HEADER = 32  # bytes


@dataclass(frozen=True)
class Layout:
    """All that the order of a stream depends on. Pairs are (vertical, horizontal)."""

    outputs: int
    kernel: tuple[int, int]
    inputs: int  # 1 if depthwise
    stride: tuple[int, int]
    dilation: tuple[int, int]
    depthwise: bool
    kernel_first: bool
    wide: bool  # the image has 16 bits
    output_block: int
    output_microblock: int

    def of_core(self, core: int, cores: int) -> "Layout":
        """The part of one among several cores that take the output channels in turn."""
        outputs, block = (len(range(core, n, cores)) for n in (self.outputs, self.output_block))
        return replace(self, outputs=outputs, output_block=block)

    def subkernels(self, axis: int) -> list[range]:
        size, step = self.kernel[axis], _SUBKERNEL // self.dilation[axis]
        return [range(start, min(start + step, size)) for start in range(0, size, step)]

    def output_blocks(self) -> Iterator[tuple[int, int]]:
        """Each one's first channel, and how many microblocks it has."""
        for first in range(0, self.outputs, self.output_block):
            channels = min(self.output_block, self.outputs - first)
            yield first, math.ceil(channels / self.output_microblock)


@dataclass(frozen=True)
class Block:
    """A stretch of the stream, with the weights of some channels at some taps of the kernel."""

    first_output: int
    first_input: int
    taps: Sequence[int]  # positions in the flattened kernel
    taps_together: int
    # Input groups, output microblocks, taps, input microblocks, outputs, inputs.
    shape: tuple[int, int, int, int, int, int]


def u55_blocks(layout: Layout) -> Iterator[Block]:
    depth = 16 if layout.kernel_first or layout.wide else 32
    together = 4 if layout.depthwise else (2 if layout.wide else 4) if layout.kernel_first else 1
    for (output, microblocks), first, rows, columns in itertools.product(
        layout.output_blocks(),
        range(0, layout.inputs, depth),
        layout.subkernels(0),
        layout.subkernels(1),
    ):
        taps = [y * layout.kernel[1] + x for y in rows for x in columns]
        taps += [_NO_TAP] * (-len(taps) % together)
        if layout.depthwise:
            groups, inner, inputs = 1, 1, 1
        elif layout.kernel_first:
            groups, inner, inputs = math.ceil(min(depth, layout.inputs - first) / 8), 1, 8
        else:
            groups, inner, inputs = 1, depth // 8, 8
        shape = (groups, microblocks, len(taps), inner, layout.output_microblock, inputs)
        yield Block(output, first, taps, together, shape)


def u85_blocks(layout: Layout, macs: int, sparse: bool) -> Iterator[Block]:
    # Channels in a block, in a group and side by side; taps taken together, and the gap after them.
    inputs, gap = 16 if sparse else 8, 0
    if layout.depthwise:
        depth, group, inputs, together = 1, 1, 1, 10
        gap = 0 if macs <= 256 and not layout.wide else 2 if macs <= 512 else 6
    elif layout.kernel_first:
        depth, group = 16, 8 if layout.wide and not sparse else 16
        together = 10 if layout.wide or sparse else 5
    else:
        shallow = macs <= 256 and layout.output_microblock == 16 and not sparse
        depth = group = 32 if shallow else 128 if sparse and not layout.wide else 64
        together = 1
    firsts = range(0, layout.inputs, depth)
    for output, microblocks in layout.output_blocks():
        for first, columns, rows in itertools.product(
            firsts, layout.subkernels(1), layout.subkernels(0)
        ):
            order = _winding_taps(layout, rows, columns)
            taps = []
            for at in range(0, len(order), together):
                some = order[at : at + together]
                taps += some + [_NO_TAP] * (together + gap - len(some))
            groups = math.ceil(min(depth, layout.inputs - first) / group)
            inner = group // inputs
            shape = (groups, microblocks, len(taps), inner, layout.output_microblock, inputs)
            yield Block(output, first, taps, together, shape)
        # The next block starts with the input channels that are still loaded.
        firsts = firsts[::-1]


def _winding_taps(layout: Layout, rows: range, columns: range) -> list[int]:
    """The U85 takes each phase of the stride apart, and every other row of it backwards."""
    down, across = layout.stride if layout.depthwise or layout.kernel_first else (1, 1)
    return [
        y * layout.kernel[1] + x
        for row, column in itertools.product(range(down), range(across))
        for turn, y in enumerate(rows[row::down])
        for x in columns[column::across][:: -1 if turn % 2 else 1]
    ]


def decode_standard(streams: Sequence[bytes], blocks: Sequence[Block]) -> np.ndarray:
    """Each decoder has a stream of its own."""
    share = _length(blocks) // len(streams)
    parts = []
    for stream in streams:
        values = np.fromiter(mlw_codec.decode(bytearray(stream)) if stream else [], np.int16)
        if len(values) < share or values[share:].any():
            raise Fault(f"a weight stream holds {len(values):,} weights, and {share:,} are needed")
        parts.append(values[:share])
    return _merged(parts, blocks[0])


def decode_fast(stream: bytes, blocks: Sequence[Block], decoders: int) -> np.ndarray:
    """The U85's other format: plain bytes, or 2-bit or 4-bit indices into a table in the header.

    It is one stream, in which the decoders take turns.
    """
    header = int.from_bytes(stream[:_FAST_HEADER], "little")
    data = np.frombuffer(stream[_FAST_HEADER:], np.uint8)
    if header & 1:
        values = data.view(np.int8).astype(np.int16) - signed(header >> 104, 8)
    else:
        entries = np.array([header >> 112 + 9 * index & 511 for index in range(16)], np.int16)
        table = np.where(entries & 1, -(entries >> 1), entries >> 1)
        bits = 2 if header & 2 else 4
        values = table[data[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1].ravel()
    if len(values) < (needed := _length(blocks)):
        raise Fault(f"a weight stream holds {len(values):,} weights, and {needed:,} are needed")
    turn = blocks[0].taps_together * math.prod(blocks[0].shape[3:]) // decoders
    turns = values[:needed].reshape(-1, decoders, turn)
    return _merged([turns[:, decoder] for decoder in range(decoders)], blocks[0])


def _length(blocks: Sequence[Block]) -> int:
    return sum(math.prod(block.shape) for block in blocks)


def _merged(parts: Sequence[np.ndarray], block: Block) -> np.ndarray:
    """The stream that a single decoder would have: several share out the output channels."""
    run = _CHANNELS_PER_DECODER * block.shape[-1]
    return np.stack([part.reshape(-1, run) for part in parts], 1).ravel()


def arranged(values: np.ndarray, layout: Layout, blocks: Sequence[Block]) -> np.ndarray:
    """The kernel, as [height, width, inputs, outputs]."""
    area, start = math.prod(layout.kernel), 0
    kernel = np.zeros((area, layout.inputs, layout.outputs), np.int16)
    for block in blocks:
        groups, microblocks, count, inner, outputs, inputs = block.shape
        end = start + math.prod(block.shape)
        part = values[start:end].reshape(block.shape).transpose(2, 0, 3, 5, 1, 4)
        part = part.reshape(count, groups * inner * inputs, microblocks * outputs)
        taps = np.array(block.taps)
        real = taps != _NO_TAP
        part = part[
            real, : layout.inputs - block.first_input, : layout.outputs - block.first_output
        ]
        ins = slice(block.first_input, block.first_input + part.shape[1])
        outs = slice(block.first_output, block.first_output + part.shape[2])
        kernel[taps[real], ins, outs] = part
        start = end
    if np.count_nonzero(kernel) != np.count_nonzero(values):
        raise Fault("a weight stream has weights where its kernel has none")
    return kernel.reshape(*layout.kernel, layout.inputs, layout.outputs)
