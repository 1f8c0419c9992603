"""What lowering did. `docs/reports.md` describes the format."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lowerdeck.util.paths import made_relative

VERSION = 1
# JSON has no infinity, so an exact match is written as this many decibels.
_EXACT_DB = 300.0
_GUARDS_SHOWN = 8


@dataclass
class PartitionSummary:
    method: str
    delegate: str
    ops: dict[str, int]
    inputs: int
    outputs: int
    bytes: int
    target: str = ""


@dataclass
class Fallback:
    """One of the model's ops that runs, wholly or in part, on the host."""

    op: str
    reason: str
    source: str
    module: str
    method: str


@dataclass
class Substitution:
    """A layer that got another precision than the target's first choice."""

    op: str
    precision: str
    reason: str
    source: str
    module: str
    method: str


@dataclass
class Repair:
    """An op that was miscompiled, and what was done about it."""

    op: str
    remedy: str  # "fence", "rewrite", "format" or "host"
    action: str
    problem: str
    source: str
    module: str
    method: str

    def __str__(self) -> str:
        return f"{self.op}: {self.action}, since {self.problem}"


@dataclass
class RecoveryStep:
    """One thing that `recover=True` tried, with the outputs' figures on the held-out batches."""

    step: str
    method: str
    before_db: float
    after_db: float | None  # None if it could not be judged
    kept: bool
    problem: str | None = None

    def __str__(self) -> str:
        if self.after_db is None:
            return f"{self.step} in {self.method}: dropped, since {self.problem}"
        verdict = "kept" if self.kept else "dropped"
        figures = f"{self.before_db:.1f} to {self.after_db:.1f} dB"
        return f"{self.step} in {self.method}: {figures}, {verdict}"


@dataclass
class Evaluation:
    """A method of the emitted program against float, over a data set."""

    method: str
    calls: int
    snr_db: float | None  # of the worst float output, over all calls together
    worst_call_db: float | None
    top_class_agreement: float | None  # in the first output, if it can hold classes
    metric: float | None  # the mean of the user's own
    # Of outputs that are a softmax's scores: the worst mean KL divergence from float's, and the
    # agreement where float's top class is at least twice as likely as the next.
    divergence: float | None = None
    clear_agreement: float | None = None
    quality_db: float | None = None  # `snr_db`, with scores judged by their divergence
    data: str = "test data"
    read: int | None = None  # calibration batches, if it was measured on some of those

    def __str__(self) -> str:
        figures = [
            self.snr_db is not None
            and f"{self.snr_db:.1f} dB, and {self.worst_call_db:.1f} dB in the worst",
            self.top_class_agreement is not None
            and f"the top class agrees in {self.top_class_agreement:.1%}",
            self.divergence is not None and f"divergence {self.divergence:.3g}",
            self.metric is not None and f"metric {self.metric:.6g}",
        ]
        read = "" if self.read is None else f" on {self.data}, of {self.read} read"
        return f"{self.method}, {self.calls} calls{read}: " + "; ".join(x for x in figures if x)


@dataclass
class IntegerTensor:
    """An input or output that the caller converts: real = scale * (integer - zero_point)."""

    method: str
    side: str
    index: int
    dtype: str
    scale: float
    zero_point: int


@dataclass
class Port:
    """One input or output of a method, as the runtime passes it. Dynamic sizes are upper bounds."""

    name: str
    dtype: str  # a tensor's, or else "int", "float", "bool" or "NoneType"
    shape: list[int] | None = None
    dynamic: bool = False
    channels_last: bool = False
    writes: str | None = None  # the input whose new value this output is


@dataclass
class Method:
    """What a caller on the device must know. `guards` are conditions that it must meet."""

    name: str
    inputs: list[Port]
    outputs: list[Port]
    guards: list[str]
    target: str
    fallback: str | None


@dataclass
class Channel:
    axis: int
    index: int
    snr_db: float

    def __str__(self) -> str:
        return f"index {self.index} of axis {self.axis}"


@dataclass
class OutputCheck:
    problem: str | None
    snr_db: float | None
    reference_snr_db: float | None
    name: str = ""  # "output 0", or "input x" for one that the model writes to
    worst_channel: Channel | None = None
    agreement: float | None = None  # the share of positions or booleans that equal PyTorch's
    unverified: str | None = None  # why a wrong output might have passed too
    claims_nothing: bool = False  # it has no figures, since the example set its ranges


@dataclass
class LayerLoss:
    op: str
    module: str
    source: str
    snr_db: float


@dataclass
class Cause:
    """Why a method is wrong. `name` is a pass's or an op's, and the rest say where it shows."""

    kind: str  # "export", "pass" or "op"
    name: str
    node: str
    op: str
    module: str
    source: str
    detail: str

    def __str__(self) -> str:
        where = self.op + (self.module and f" in {self.module}") + f" ({self.source})"
        if self.kind == "export":
            return f"the exported graph already differs from the module: {self.detail}"
        if self.kind == "op":
            return f"{where} is emitted wrongly: {self.detail}"
        return f"the pass {self.name} changes the result" + (self.op and f", first at {where}")


@dataclass
class Check:
    """The verification of one method."""

    method: str
    outputs: list[OutputCheck]
    worst_layers: list[LayerLoss]
    cause: Cause | None = None
    calls: int = 1
    left_out: list[str] = field(default_factory=list)  # inputs that PyTorch refuses, and why
    not_run: str | None = None  # what PyTorch stood in for, and why this machine cannot run that


@dataclass
class Report:
    target: str
    options: dict[str, Any]
    executor: str
    bytes: int
    arena_bytes: list[int]  # for each memory bank
    partitions: list[PartitionSummary]
    fallbacks: list[Fallback]
    substitutions: list[Substitution]
    integer_io: list[IntegerTensor]
    kernels: list[str]
    seconds: dict[str, float]
    pass_seconds: dict[str, float]
    cost: dict[str, int]
    warnings: list[str] = field(default_factory=list)
    verification: list[Check] | None = None
    repairs: list[Repair] = field(default_factory=list)
    methods: list[Method] = field(default_factory=list)
    on_fallback: list[Fallback] = field(default_factory=list)  # with the main target's reasons
    recovery: list[RecoveryStep] = field(default_factory=list)
    widened: dict[str, str] = field(default_factory=dict)  # the `precision` that mending added
    evaluation: Evaluation | None = None  # on test data, or else the worst of `accuracy`
    accuracy: list[Evaluation] = field(default_factory=list)  # on held-out calibration data
    peak_bytes: int | None = None  # that the runtime held here while it was checked

    def to_dict(self) -> dict[str, Any]:
        def finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                key: math.copysign(_EXACT_DB, v) if isinstance(v, float) and math.isinf(v) else v
                for key, v in items
            }

        return made_relative({"version": VERSION, **dataclasses.asdict(self, dict_factory=finite)})

    def __str__(self) -> str:
        delegated = sum(sum(partition.ops.values()) for partition in self.partitions)
        spare = ", ".join(dict.fromkeys(m.fallback for m in self.methods if m.fallback))
        lines = [
            f"target      {self.target}",
            f"program     {self.bytes:,} bytes, in {sum(self.seconds.values()):.2f} s",
            f"arena       {' + '.join(f'{size:,}' for size in self.arena_bytes)} bytes",
            *[f"peak        {self.peak_bytes or 0:,} bytes, measured here"] * bool(self.peak_bytes),
            f"partitions  {len(self.partitions)}, with {delegated} ops",
            *(
                f"fallback    {name}, with {len(self.on_fallback)} of the model's ops"
                for name in [spare]
                if spare
            ),
            *grouped([(f"{f.op}: {f.reason}", f.source) for f in self.on_fallback]),
            f"host ops    {len(self.fallbacks)}",
            *grouped([(f"{f.op}: {f.reason}", f.source) for f in self.fallbacks]),
            f"kernels     {', '.join(self.kernels) or 'none'}",
            f"executor    {self.executor}",
        ]
        for method in self.methods:
            shown, more = method.guards[:_GUARDS_SHOWN], len(method.guards[_GUARDS_SHOWN:])
            lines += [f"guard       {method.name}: {guard}" for guard in shown]
            lines += [f"  and {more} more; see the JSON report"] * bool(more)
            lines += [
                f"writes      {method.name}: output {index} is the new value of input {port.writes}"
                for index, port in enumerate(method.outputs)
                if port.writes
            ]
        if self.substitutions:
            lines.append(
                f"precision   differs from the target's in {len(self.substitutions)} layers"
            )
            lines += grouped(
                [(f"{s.op} in {s.precision}: {s.reason}", s.source) for s in self.substitutions]
            )
        lines += [f"recover     {step}" for step in self.recovery]
        if self.widened:
            kinds = [f"{op} to {to}" for op, to in self.widened.items() if "@" not in op]
            counts = Counter(to for op, to in self.widened.items() if "@" in op).items()
            lines.append(
                "widened     " + ", ".join([*kinds, *(f"{n} ops to {to}" for to, n in counts)])
            )
        if self.repairs:
            lines.append(f"repairs     {len(self.repairs)}")
            lines += grouped([(str(repair), repair.source) for repair in self.repairs])
        lines += [
            f"{t.side:12}{t.index} is {t.dtype}, scale {t.scale:.9g}, zero point {t.zero_point}"
            for t in self.integer_io
        ]
        if self.cost:
            lines.append("cost        " + ", ".join(f"{k} {v:,}" for k, v in self.cost.items()))
        for check in self.verification or ():
            is_measured = any(each.method == check.method for each in self.accuracy)
            lines += [
                f"verify      {check.method} {x.name}: {_verdict(x, is_measured)}"
                for x in check.outputs
            ]
            lines += [f"not run     {check.method}: {check.not_run}"] * bool(check.not_run)
            lines += [f"not tried   {check.method} on {inputs}" for inputs in check.left_out]
            lines += [f"cause       {check.cause}"] * bool(check.cause)
            lines += [
                f"  {x.snr_db:5.1f} dB in {x.module or 'the model'}, {x.op} ({x.source})"
                for x in check.worst_layers
            ]
        lines += [f"accuracy    {each}" for each in self.accuracy]
        if self.evaluation and self.evaluation not in self.accuracy:
            lines.append(f"evaluate    {self.evaluation}")
        return "\n".join([*lines, *(f"warning     {warning}" for warning in self.warnings)])


def grouped(entries: list[tuple[str, str]], most: int = 10) -> list[str]:
    sources: dict[str, list[str]] = {}
    for text, source in entries:
        sources.setdefault(text, []).append(source)
    lines = [f"  {len(places)} x {text} ({places[0]})" for text, places in sources.items()]
    return lines[:most] + [f"  and {len(lines) - most} more kinds; see the JSON report"] * (
        len(lines) > most
    )


def _verdict(output: OutputCheck, is_measured: bool) -> str:
    """Where accuracy `is_measured` on held-out data, the example's figures would only mislead."""
    if output.problem:
        return f"WRONG: {output.problem}"
    if output.unverified:
        return f"UNVERIFIED: {output.unverified}"
    if output.claims_nothing or (is_measured and output.reference_snr_db is not None):
        return "matches its quantized reference"
    if output.agreement is not None and output.agreement < 1:
        return f"agrees with PyTorch in {output.agreement:.1%} of its values"
    if output.snr_db is None or math.isinf(output.snr_db):
        return "matches PyTorch"
    if output.reference_snr_db is None:
        return f"matches PyTorch to {output.snr_db:.1f} dB"
    reference = f"quantized reference: {output.reference_snr_db:.1f} dB"
    worst = f"; {x}: {x.snr_db:.1f} dB" if (x := output.worst_channel) else ""
    return f"{output.snr_db:.1f} dB against float ({reference}{worst})"
