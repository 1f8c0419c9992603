"""What all firmware runners share. A board supplies its files, its memories and its emulator."""

import contextlib
import tempfile
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from lowerdeck.errors import InputError, LoweringError
from lowerdeck.pte import Pte
from lowerdeck.pte.manifest import Manifest
from lowerdeck.runners import Execution, Runner, require_delegates
from lowerdeck_runners import cmake
from lowerdeck_runners.baremetal.code import KernelSet
from lowerdeck_runners.baremetal.custom import custom_kernels
from lowerdeck_runners.baremetal.generate import PROJECT, Program, generate
from lowerdeck_runners.baremetal.header import DEFAULT_NAME, harness, require_usable, template
from lowerdeck_runners.baremetal.kernels import LIBRARY
from lowerdeck_runners.baremetal.methods import VIEW
from lowerdeck_runners.baremetal.self_test import trials
from lowerdeck_runners.baremetal.session import Service, Session

IMAGE = "firmware.elf"
CORTEX_M_STARTUP = PROJECT / "cortex_m"


def read_board(*folders: Path) -> dict[str, bytes]:
    """The files in these folders, and the stream to the host that every board has."""
    paths = [*PROJECT.glob("stream.[ch]"), *(p for folder in folders for p in folder.iterdir())]
    return {path.name: path.read_bytes() for path in paths}


def cortex_m_emulator(machine: str) -> Sequence[str]:
    """The command for a board that starts with `CORTEX_M_STARTUP`."""
    return (
        *("qemu-system-arm", "-M", machine, "-nic", "none", "-kernel", IMAGE),
        *("-display", "none", "-monitor", "none", "-serial", "none"),
        *("-icount", "shift=5,sleep=off,align=off"),
        *("-semihosting-config", "enable=on,target=native"),
    )


def require_room(what: str, size: int, memory: str, capacity: int, advice: str = "") -> None:
    if size > capacity:
        message = f"{what} needs {size:,} bytes, and {memory} holds {capacity:,}{advice}"
        raise LoweringError(message, "build")


def _memory_use(image: Path) -> dict[str, int]:
    """Initialized data counts twice: its first values are in flash."""
    with image.open("rb") as file:
        loaded = [s for s in ELFFile(file).iter_sections() if s["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    return {
        "flash": sum(s["sh_size"] for s in loaded if s["sh_type"] != "SHT_NOBITS"),
        "ram": sum(s["sh_size"] for s in loaded if s["sh_flags"] & SH_FLAGS.SHF_WRITE),
    }


def _for_make(name: str, program: Program) -> bytes:
    text = template("sources.mk.in", name).replace("@SOURCES@", " ".join(program.sources))
    return text.replace("@KEPT@", " ".join(program.kept_functions)).encode()


@dataclass(frozen=True)
class FirmwareRunner(Runner):
    kernel: tuple[str, ...] = field(
        default=(), metadata={"help": "link this kernel too, such as aten::add.out"}
    )
    custom_kernel: tuple[str, ...] = field(
        default=(), metadata={"help": "NAME=FILE: your own C for a kernel"}
    )
    toolchain_file: Path | None = field(
        default=None, metadata={"help": "a CMake toolchain file to use in place of the default"}
    )
    define: tuple[str, ...] = field(default=(), metadata={"help": "NAME=VALUE, for CMake"})
    timeout: float = field(default=120, metadata={"help": "seconds after which a run is a hang"})
    model_name: str = field(
        default=DEFAULT_NAME,
        kw_only=True,
        metadata={"help": "of its CMake library, its header and its C functions"},
    )
    profile: bool = field(
        default=False, kw_only=True, metadata={"help": "count the instructions of each op"}
    )
    self_test: bool = field(
        default=False, kw_only=True, metadata={"help": "add a function that checks the firmware"}
    )
    self_test_input: tuple[str, ...] = field(
        default=(), kw_only=True, metadata={"help": "a file of its inputs; by default, noise"}
    )

    name: ClassVar[str]
    library: ClassVar[KernelSet] = LIBRARY

    def __post_init__(self) -> None:
        require_usable(self.model_name)
        if not 0 < self.timeout < 1e6:
            raise InputError(
                f"the timeout must be a positive number of seconds, not {self.timeout}"
            )

    @abstractmethod
    def board_files(self, pte: Pte, program: Program) -> Mapping[str, bytes]:
        """The files of board/, or `LoweringError` if the program does not fit.

        toolchain.cmake picks the compiler. board.cmake adds what board.h declares, the startup
        code and the linker script to the target `firmware`.
        """

    @abstractmethod
    def emulator(self) -> Sequence[str]:
        """The command that boots `IMAGE` in its folder, with the board's stream on stdio."""

    def definitions(self) -> list[str]:
        """NAME=VALUE, for CMake."""
        file = self.toolchain_file
        if file and not Path(file).is_file():
            raise InputError(f"cannot read {file}: No such file")
        return [*self.define, *([f"CMAKE_TOOLCHAIN_FILE={Path(file).resolve()}"] if file else [])]

    def services(self, pte: Pte, artifacts: Mapping[str, bytes]) -> Mapping[int, Service]:
        """What answers the board's own messages, by their tags."""
        return {}

    def kernels(self) -> Collection[str]:
        return {*self._kernel_set().kernels, VIEW}

    def check_delegates(self, pte: Pte) -> None:
        require_delegates(pte, self.name, self.library.delegates)

    def check_program(self, pte: Pte) -> None:
        generate(pte, self._kernel_set())

    def build(self, pte: Pte, artifacts: Mapping[str, bytes], folder: Path) -> Manifest:
        program = self._build(pte, artifacts, folder)
        sizes = _memory_use(folder / IMAGE)
        sizes |= {"weights": program.weight_bytes, "arena": program.arena_bytes}
        return Manifest(self.name, IMAGE, program.kernels, pte.delegates, sizes=sizes)

    def run(
        self, pte: Pte, artifacts: Mapping[str, bytes], method: str, inputs: Sequence[Any]
    ) -> Execution:
        with tempfile.TemporaryDirectory() as folder, self.boot(pte, artifacts, Path(folder)) as on:
            outputs = on.run(method, inputs)
            return Execution(outputs, {"instructions": on.instructions, **on.profile})

    def instructions_by_call(
        self, pte: Pte, artifacts: Mapping[str, bytes], method: str, inputs: Sequence[Any]
    ) -> dict[int, int]:
        profiled = replace(self, profile=True)
        with tempfile.TemporaryDirectory() as tmp, profiled.boot(pte, artifacts, Path(tmp)) as on:
            on.run(method, inputs)
            return dict(on.by_position)

    @contextlib.contextmanager
    def boot(self, pte: Pte, artifacts: Mapping[str, bytes], folder: Path) -> Iterator[Session]:
        """Build in `folder` and start the emulator, for any number of runs."""
        command, program = self.emulator(), self._build(pte, artifacts, folder)
        services = self.services(pte, artifacts)
        with Session(
            command, folder, program.methods, self.timeout, services, program.steps
        ) as session:
            yield session

    def _kernel_set(self) -> KernelSet:
        return self.library | custom_kernels(self.custom_kernel)

    def _build(self, pte: Pte, artifacts: Mapping[str, bytes], folder: Path) -> Program:
        self.check_delegates(pte)
        kernels = self._kernel_set()
        custom = [option.partition("=")[0] for option in self.custom_kernel]
        is_tested, extra = self.self_test or self.self_test_input, [*self.kernel, *custom]
        calls = trials(pte, artifacts, self.self_test_input) if is_tested else None
        program = generate(pte, kernels, extra, self.model_name, self.profile, calls)
        settings = {
            "MODEL_SOURCES": program.sources,
            "MODEL_KEPT_FUNCTIONS": program.kept_functions,
            "MODEL_DRIVERS": [kernels.drivers[d] for d in pte.delegates if d in kernels.drivers],
        }
        listing = "".join(f"set({name} {' '.join(items)})\n" for name, items in settings.items())
        files = harness(self.model_name)
        files |= {f"board/{name}": text for name, text in self.board_files(pte, program).items()}
        files |= program.files | {"program.cmake": listing.encode()}
        files["sources.mk"] = _for_make(self.model_name, program)
        cmake.build_runner(folder, files, IMAGE, self.definitions())
        return program
