"""Arm's prebuilt ExecuTorch runner, an independent reader of our programs, in QEMU.

It comes from Arm's `mlia-ethos-u` wheel. QEMU has no NPU, so the driver's calls are caught through
the debugger's stub, and the simulator answers them.
"""

import contextlib
import socket
import struct
import subprocess
import sys

import pytest
import torch
from elftools.elf.elffile import ELFFile

import lowerdeck
from benchmarks.models import workload
from lowerdeck.pte import Pte
from lowerdeck_arm import simulator
from lowerdeck_arm.blob import Blob
from toolkit import needs_runner

pytestmark = [pytest.mark.slow, needs_runner("corstone-300")]
MODEL, INPUT, OUTPUT = 0x90000000, 0x92000000, 0x93000000
LR, PC = 14, 15
# These would touch the NPU. Each returns 0 at once, except that a driver must not be null.
SKIPPED = ("arm_ethosu_npu_init", "ETHOSU_PMU_", "ethosu_invoke_v3")
SKIPPED += ("ethosu_reserve_driver", "ethosu_release_driver")
ENDS = ("exit", "HardFault_Handler")


class Debugger:
    """Enough of GDB's remote protocol."""

    def __init__(self, connection):
        self._stream = connection.makefile("rwb")

    def ask(self, text):
        self._stream.write(b"+$%s#%02x" % (text.encode(), sum(text.encode()) % 256))
        self._stream.flush()
        reply = b"".join(iter(lambda: self._stream.read(1) or b"#", b"#"))
        self._stream.read(2)
        return reply.partition(b"$")[2].decode()

    def read(self, address, size):
        parts = (f"m{address + at:x},{min(size - at, 1024):x}" for at in range(0, size, 1024))
        return bytes.fromhex("".join(map(self.ask, parts)))

    def write(self, address, data):
        assert self.ask(f"M{address:x},{len(data):x}:{data.hex()}") == "OK"

    def registers(self):
        return list(struct.unpack("<16I", bytes.fromhex(self.ask("g"))[:64]))

    def leave_function(self, result):
        values, rest = self.registers(), self.ask("g")[128:]
        values[0], values[PC] = result, values[LR] & ~1
        assert self.ask(f"G{struct.pack('<16I', *values).hex()}{rest}") == "OK"


@contextlib.contextmanager
def booted(image, folder):
    ours, theirs = socket.socketpair()
    ours.settimeout(30)
    command = ["qemu-system-arm", "-M", "mps3-an547", "-nic", "none", "-display", "none", "-S"]
    command += ["-kernel", image, "-serial", "file:console.txt", "-monitor", "none"]
    command += ["-chardev", f"socket,id=stub,fd={theirs.fileno()}", "-gdb", "chardev:stub"]
    for name, address in (("model.pte", MODEL), ("input.bin", INPUT)):
        command += ["-device", f"loader,file={name},addr={address},force-raw=on"]
    with ours, theirs, subprocess.Popen(command, cwd=folder, pass_fds=[theirs.fileno()]) as qemu:
        try:
            yield Debugger(ours)
        finally:
            qemu.kill()


def serve_npu(debugger, lowered):
    data = bytes(Pte(lowered.buffer).file.program.backend_delegate_data[0].data)
    blob = Blob.unpack(data)
    _, commands, size, bases = debugger.registers()[:4]
    weights, scratch = struct.unpack("<2Q", debugger.read(bases, 16))
    assert debugger.read(commands, size) == blob.commands
    assert debugger.read(weights, len(blob.weights)) == blob.weights
    outputs = simulator.run(
        blob, [debugger.read(scratch + port.offset, port.nbytes) for port in blob.inputs]
    )
    for port, output in zip(blob.outputs, outputs, strict=True):
        debugger.write(scratch + port.offset, output)


def test_arms_runner_loads_and_runs_ds_cnn(tmp_path):
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
    install += ["--python", sys.executable, "--target", tmp_path, "mlia-ethos-u==0.1.0"]
    subprocess.run(install, check=True)
    (image,) = tmp_path.glob("**/*sse-300*executorch*/mlek_inference_runner.axf")
    with image.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
        stops = {s["st_value"] & ~1: s.name for s in symbols if s.name.startswith(SKIPPED + ENDS)}

    work = workload("ds_cnn")
    lowered = lowerdeck.lower(work.model, work.example, "ethos-u55", calibration=work.calibration)
    lowered.save(tmp_path / "model.pte")
    (tmp_path / "input.bin").write_bytes(work.example[0].numpy().tobytes())
    (expected,) = lowered.run(*work.example)

    with booted(image, tmp_path) as debugger:
        for address in stops:
            assert debugger.ask(f"Z0,{address:x},2") == "OK"
        while debugger.ask("c") and (name := stops[debugger.registers()[PC]]) not in ENDS:
            if name == "ethosu_invoke_v3":
                serve_npu(debugger, lowered)
            debugger.leave_function(int(name == "ethosu_reserve_driver"))
        actual = torch.frombuffer(
            bytearray(debugger.read(OUTPUT, expected.nbytes)), dtype=torch.float32
        )
    assert name == "exit" and "Inference completed" in (tmp_path / "console.txt").read_text()
    assert torch.equal(actual, expected.flatten())
