"""Takes a job apart as Arm's driver does, and steps through its commands."""

import struct
from collections import Counter
from collections.abc import Iterator

from lowerdeck.errors import ExecutionError
from lowerdeck_arm.simulator.memory import Memory
from lowerdeck_arm.simulator.npu import Npu
from lowerdeck_arm.simulator.registers import FIRST_REGISTER, Fault, choice
from lowerdeck_arm.simulator.u55 import U55
from lowerdeck_arm.simulator.u65 import U65
from lowerdeck_arm.simulator.u85 import U85

_PRODUCTS: dict[int, type[Npu]] = {0: U55, 1: U65, 2: U85}
_DRIVER_ACTIONS = {1: "configuration", 2: "commands", 5: "nothing"}
_HAS_PAYLOAD = 1 << 14


def execute(job: bytes, weights: bytes, scratch: bytes, fast_scratch: bool) -> bytes:
    place = "in its header"
    try:
        configuration, words = _unwrap(job)
        kind = choice(_PRODUCTS, configuration >> 28, "NPU product")
        macs = 1 << (configuration & 15)
        memory = Memory(weights, scratch, kind.internal_bytes(macs), fast_scratch)
        npu = kind(macs, memory)
        for position, code, parameter, payload in _commands(words):
            place = f"at word {position}"
            if npu.step(code, parameter, payload) == "STOP":
                return memory.scratch.tobytes()
        raise Fault("it ends without a STOP")
    except Fault as fault:
        raise ExecutionError(f"the Ethos-U command stream fails {place}: {fault}") from None


def operations(job: bytes) -> Counter[str]:
    """The commands that compute or move data, by their names."""
    try:
        configuration, words = _unwrap(job)
        names = choice(_PRODUCTS, configuration >> 28, "NPU product").interface.short
    except Fault as fault:
        raise ExecutionError(f"the Ethos-U command stream cannot be read: {fault}") from None
    codes = (code for _, code, _, payload in _commands(words) if payload is None)
    found = (names[code] for code in codes if code < FIRST_REGISTER)
    return Counter(name for name in found if not name.endswith(("WAIT", "STOP")))


def _unwrap(job: bytes) -> tuple[int, tuple[int, ...]]:
    """The word that names the NPU that the job was compiled for, and the commands' words."""
    words = struct.unpack_from(f"<{len(job) // 4}I", job)
    try:
        if job.startswith(b"COP2"):
            length, metadata_length = words[5] // 4, words[6] // 4
            return words[10], words[7 + metadata_length : 6 + length]
        if not job.startswith(b"COP1"):
            raise Fault(f"it starts with {job[:4]!r}, which is no format of the driver's")
        configuration, at = None, 1
        while (action := choice(_DRIVER_ACTIONS, words[at] & 255, "driver action")) != "commands":
            if action == "configuration":
                configuration, at = words[at + 1], at + 2
            at += 1
    except IndexError:
        raise Fault("it is truncated") from None
    if configuration is None:
        raise Fault("it does not say which NPU it is for")
    length = words[at] >> 16 | (words[at] >> 8 & 255) << 16
    return configuration, words[at + 1 : at + 1 + length]


def _commands(words: tuple[int, ...]) -> Iterator[tuple[int, int, int, int | None]]:
    """Each one's position, code and 16-bit parameter, and the word that follows if it has one."""
    numbered = enumerate(words)
    for position, word in numbered:
        payload = None
        if word & _HAS_PAYLOAD:
            if position + 1 == len(words):
                return
            _, payload = next(numbered)
        yield position, word & 0xFFFF & ~_HAS_PAYLOAD, word >> 16, payload
