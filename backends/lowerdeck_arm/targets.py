"""The TOSA, Ethos-U and VGF targets, their options, and what each makes of a TOSA graph."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import torch
from torch.fx import Node

from lowerdeck.errors import ExecutionError, InputError, Refusal, require
from lowerdeck.formats.schemes import FP32, Activations, Scheme, Weights
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten
from lowerdeck.pte import Pte
from lowerdeck.rules import Op
from lowerdeck.runners import Runner
from lowerdeck.target import Delegate, Partition, Target
from lowerdeck.util import files
from lowerdeck_arm import BACKEND, passes, vela, vgf
from lowerdeck_arm.blob import BACKEND_ID, SCRATCH_REGION, Blob
from lowerdeck_arm.builder import Builder, Profile
from lowerdeck_arm.executor import as_bytes, vela_fault
from lowerdeck_arm.layer_costs import by_op
from lowerdeck_arm.reference import TOSA_BACKEND_ID, ReferenceGraph, artifact_name
from lowerdeck_arm.rewrites import REWRITES
from lowerdeck_arm.rules import RULES
from lowerdeck_arm.runner.corstone import CorstoneRunner
from lowerdeck_arm.tosa import Call, Tensor, serialize
from lowerdeck_arm.vela_ini import normalized
from lowerdeck_arm.vgf import emulation
from lowerdeck_arm.vgf.tools import convert
from lowerdeck_runners.baremetal.generate import ram_bytes

INT8 = Scheme("int8", Activations(torch.int8), Weights(8, "channel"))
INT16 = Scheme("int16", Activations(torch.int16, symmetric=True), Weights(8, "channel"))


@dataclass(frozen=True)
class _Npu:
    mac_counts: tuple[int, ...]
    macs: int
    system_config: str
    memory_mode: str


# The defaults are those of ExecuTorch's own flow.
_NPUS = {
    "ethos-u55": _Npu((32, 64, 128, 256), 128, "Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "ethos-u65": _Npu((256, 512), 256, "Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "ethos-u85": _Npu((128, 256, 512, 1024, 2048), 256, "Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
_NPU_OPTIONS = ("macs", "system_config", "memory_mode", "vela_config", "vela_flag", "max_sram")
_INTEGER_OPTIONS = ("activation_bits", "integer_io")
# Unlike slices, these keep permutes on either side from cancelling, so they have to win clearly.
_BARRIERS = (aten.index_select.default, aten.reshape.default)
_BARRIER_MARGIN, _BARRIER_CYCLES = 2, 2000


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class ArmTarget(Target):
    name: str = "ethos-u55"
    macs: int | None = _option(None, "MACs per cycle (default: 128 on the U55, otherwise 256)")
    system_config: str | None = _option(None, "a System_Config section of Vela's ini file")
    memory_mode: str | None = _option(None, "a Memory_Mode section of Vela's ini file")
    vela_config: Path | None = field(
        default=None, metadata={"help": "an ini file to replace Vela's"}
    )
    vela_flag: tuple[str, ...] = _option(
        (), "one more argument for Vela: --vela-flag=--optimise=Size"
    )
    max_sram: int | None = _option(None, "all the RAM that a run may need, such as 512K")
    activation_bits: Literal[8, 16] = _option(8, "16 is more accurate, and slower")
    integer_io: bool = _option(False, "take and return integers, for firmware without float")

    rules = RULES
    rewrites = REWRITES
    dynamic_shapes = False
    longest_unrolled = 32

    def __post_init__(self) -> None:
        BACKEND.require_target(self.name)
        for option in fields(self):
            if (
                option.name in self._foreign_options
                and getattr(self, option.name) != option.default
            ):
                raise InputError(f"{self.name} has no option {option.name}")
        if self.activation_bits not in (8, 16):
            raise InputError(f"activation_bits must be 8 or 16, not {self.activation_bits!r}")
        if self.name in _NPUS:
            self._settle_npu_options(_NPUS[self.name])

    def _settle_npu_options(self, npu: _Npu) -> None:
        for option in ("macs", "system_config", "memory_mode"):
            if getattr(self, option) is None:
                object.__setattr__(self, option, getattr(npu, option))
        if self.macs not in npu.mac_counts:
            counts = ", ".join(map(str, npu.mac_counts))
            raise InputError(f"macs must be one of {counts} on {self.name}, not {self.macs!r}")
        if self.max_sram is not None and self.max_sram <= 0:
            raise InputError(f"max_sram must be positive, not {self.max_sram}")
        if isinstance(self.vela_flag, str):
            raise InputError("vela_flag must be a tuple of arguments, not one string")
        if self.vela_config is not None and not Path(self.vela_config).is_file():
            raise InputError(f"vela_config: there is no file {self.vela_config}")

    @property
    def _foreign_options(self) -> tuple[str, ...]:
        if self.name in _NPUS:
            return ()
        return _NPU_OPTIONS + (_INTEGER_OPTIONS if self._profile.floats else ())

    @functools.cached_property
    def _profile(self) -> Profile:
        u55 = self.name in ("ethos-u55", "ethos-u65")
        return Profile(self.name.endswith("-fp32"), self.name in _NPUS, u55, self.macs in (32, 64))

    @property
    def executor(self) -> str:  # type: ignore[override]
        if self.name in vgf.TARGETS and emulation.is_available():
            return "vulkan-emulation-layer"
        return "ethos-u-simulator" if self._profile.npu else "tosa-reference-model"

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        if self._profile.floats:
            return (FP32,)
        return (INT16, INT8) if self.activation_bits == 16 else (INT8,)

    @property
    def named_schemes(self) -> tuple[Scheme, ...]:
        return (
            self.schemes if self._profile.floats else tuple(dict.fromkeys((*self.schemes, INT16)))
        )

    def schemes_for(self, node: Node) -> Sequence[Scheme]:
        """A median is on its operand's grid, where 8 bits round that of centred values to zero."""
        is_median = node.target in (aten.median.dim, aten.median.default)
        return (INT16, INT8) if is_median and not self._profile.floats else self.schemes

    def builder(self) -> Builder:
        if self.name in vgf.TARGETS:
            return Builder(self._profile, self._convert)
        if self._profile.npu:
            return Builder(self._profile, self._compile, self._cycles)
        return Builder(self._profile, self._keep)

    def check(self, op: Op) -> None:
        op.emit(Builder(self._profile))

    def time_of(self, ops: Sequence[Op]) -> float | None:
        """Vela's own estimate, in cycles. Before layout, it cannot be had for a window."""
        if not self._profile.npu or any(op.rule.channels_last for op in ops):
            return None
        if all(op.target is aten.slice.Tensor and op.step == 1 for op in ops):
            return 0  # The next operator reads through it.
        builder = Builder(self._profile, estimate=self._cycles)
        for op in ops:
            op.emit(builder)
        try:
            cycles = builder.cycles_for(builder.read(ops[-1].output))
        except Refusal:
            return None
        is_barrier = any(op.target in _BARRIERS for op in ops)
        return _BARRIER_MARGIN * cycles + _BARRIER_CYCLES if is_barrier else cycles

    def optimize(self, editor: Editor) -> None:
        passes.optimize(editor, self._profile.npu)

    def vendor_fault(self, delegate: Delegate, inputs: Sequence[torch.Tensor]) -> str | None:
        if not self._profile.npu:
            return None
        narrowed = [x.int() if x.dtype == torch.int64 else x for x in inputs]
        graph = ReferenceGraph(delegate.artifacts[artifact_name(delegate.blob)])
        try:
            return vela_fault(Blob.unpack(delegate.blob), graph, as_bytes(narrowed))
        except ExecutionError:
            return None  # TOSA leaves the result undefined for these inputs.

    def total_cost(self, delegates: Sequence[Delegate]) -> dict[str, int]:
        """Delegates run one at a time, so they share their SRAM."""
        if not self._profile.npu:
            return {}
        total = {"cycles": 0, "sram_bytes": 0, "flash_bytes": 0} | super().total_cost(delegates)
        shared = total.keys() & {"sram_bytes", "cache_bytes"}
        return total | {k: max((x.cost.get(k, 0) for x in delegates), default=0) for k in shared}

    def layer_costs(self, partition: Partition) -> dict[str, dict[Node, int]]:
        if not self._profile.npu:
            return {}
        builder = Builder(self._profile, self._keep, self._cycles)
        for op in partition.ops:
            op.emit(builder)
        graph = builder.finish(partition).blob
        flags = [] if partition.room is None else self._within(graph, partition.room)[2]
        return by_op(builder, vela.estimate_operators(graph, *self._vela_settings(*flags)))

    def ram_bytes(self, pte: Pte, cost: Mapping[str, int]) -> int | None:
        """Where the SRAM is only the NPU's cache, all else is in DRAM, and Vela's figure stands."""
        if not self._profile.npu or "cache_bytes" in cost:
            return None
        return ram_bytes(pte, CorstoneRunner.library)

    def firmware_runner(self) -> Runner | None:
        return CorstoneRunner(npu_macs=self.macs) if self.name == "ethos-u55" else None  # type: ignore[arg-type]

    def options(self) -> dict[str, Any]:
        own = {option.name for option in fields(self)} - set(self._foreign_options)
        found = {key: value for key, value in super().options().items() if key in own}
        return found | ({"vela_flag": " ".join(self.vela_flag)} if "vela_flag" in own else {})

    def _keep(self, graph: bytes, partition: Partition) -> Delegate:
        specification = "TOSA-1.0+FP" if self._profile.floats else "TOSA-1.0+INT+int16"
        specs = {"tosa_spec": specification.encode(), "output_format": b"tosa"}
        return Delegate(TOSA_BACKEND_ID, graph, specs, artifacts={artifact_name(graph): graph})

    def _convert(self, graph: bytes, partition: Partition) -> Delegate:
        blob = convert(graph)
        return Delegate(vgf.BACKEND_ID, blob, artifacts={artifact_name(blob): graph})

    @property
    def _accelerator(self) -> str:
        return f"{self.name}-{self.macs}"

    def _vela_settings(self, *more_flags: str) -> tuple[list[str], str | None]:
        """Its flags, and the text of the user's own ini file."""
        flags = [
            f"--accelerator-config={self._accelerator}",
            f"--system-config={self.system_config}",
            f"--memory-mode={self.memory_mode}",
            *([] if self.vela_config else ["--config=Arm/vela.ini"]),
            *self.vela_flag,
            *more_flags,
        ]
        # Vela reads these in a process of its own.
        files.keep(*(Path(flag.rpartition("=")[2]) for flag in self.vela_flag))
        if not self.vela_config:
            return flags, None
        return flags, normalized(files.read_text(Path(self.vela_config)), str(self.vela_config))

    def _cycles(self, graph: bytes) -> int:
        flags, ini = self._vela_settings()
        return vela.cycles(graph, tuple(flags), ini)

    def _vela(self, graph: bytes, *more_flags: str) -> tuple[Blob, dict[str, int]]:
        flags, ini = self._vela_settings(*more_flags)
        try:
            return vela.compile_graph(graph, flags, ini)
        except Refusal:
            # If the simplest graph fails too, the settings are at fault, and no op is.
            source, copy = (Tensor((1, 1, 1, 16), torch.int8) for _ in range(2))
            simplest = serialize([Call("IDENTITY", [source], copy, ())], [source], [copy])
            try:
                vela.compile_graph(simplest, flags, ini)
            except Refusal as refusal:
                settings = self.vela_config or "these settings"
                raise InputError(f"nothing compiles with {settings}: {refusal}") from None
            raise

    def _within(self, graph: bytes, room: int | None) -> tuple[Blob, dict[str, int], list[str]]:
        """Vela can often trade cycles for memory. Also gives any flag that made it do so."""
        if room is None:
            return *self._vela(graph), []
        tried = []
        for flag in (f"--arena-cache-size={max(room, 1)}", "--optimise=Size"):
            tried.append((*self._vela(graph, flag), [flag]))
            if tried[-1][1]["sram_bytes"] <= room:
                break
        return min(tried, key=lambda each: each[1]["sram_bytes"])

    def _compile(self, graph: bytes, partition: Partition) -> Delegate:
        blob, cost, _ = self._within(graph, partition.room)
        for ports, values in ((blob.inputs, partition.inputs), (blob.outputs, partition.outputs)):
            # The runtime binds them by position, and looks for them in the scratch buffer.
            sizes = [torch.Size(v.shape).numel() * v.stored_dtype.itemsize for v in values]
            require([p.nbytes for p in ports] == sizes, "Vela changed its inputs or outputs")
            if any(port.region != SCRATCH_REGION for port in ports):
                raise InputError("the runtime cannot use Vela's separate input and output regions")
        packed = blob.pack()
        specs = {"target": self._accelerator.encode()}
        return Delegate(
            BACKEND_ID, packed, specs, cost=cost, artifacts={artifact_name(packed): graph}
        )
