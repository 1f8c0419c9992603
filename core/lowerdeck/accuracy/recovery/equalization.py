"""Moves scale between neighbouring layers, channel by channel, to where it costs least.

Cross-layer equalization (Nagel et al., 2019) does so for weights with one scale, SmoothQuant (Xiao
et al., 2023) for activations with outliers, and AWQ (Lin et al., 2024) for 4-bit weights. Here one
estimate of the noise covers all three: each rounded tensor adds the square of its step, times what
its entries matter to the outputs. The factors that make the sum least are found by descent.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from lowerdeck.accuracy.recovery.channels import FIXED, Channels, Scaled
from lowerdeck.accuracy.recovery.layers import Shared, channel_axis
from lowerdeck.accuracy.runs import Call, real_part
from lowerdeck.accuracy.sensitivity import observe_effects
from lowerdeck.formats.schemes import Scheme, Weights
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, sole_user
from lowerdeck.ir.opsets import LAYERS, MOVEMENT
from lowerdeck.ir.origin import Origin, origin_of

# A norm of this order stands for the largest entry, and has a slope in all of them.
_ORDER = 8
_CAUTION = 6  # in trusting that a quiet channel stays quiet
_ROWS, _STEPS, _PACE, _MOST_LOG = 48, 50, 0.15, 4.0


@dataclass(frozen=True)
class _Noise:
    """Of one rounded tensor, as [groups, rows, blocks, columns]. A block of a row has one step."""

    powers: Tensor  # of the entries' sizes, over `unit`
    unit: Tensor  # the step that the largest entry would give
    columns: Tensor  # their channels, whose factors multiply the entries to the power of `sign`
    column_effect: Tensor
    row_effect: Tensor
    sign: int = 1
    rows: Tensor | None = None  # their channels, if all rows have one step

    @classmethod
    def of(cls, sizes: Tensor, steps: float, *others: Tensor, **options: object) -> "_Noise":
        largest = sizes.max().clamp(min=1e-30)
        return cls((sizes / largest).clamp(min=1e-3) ** _ORDER, largest / steps, *others, **options)  # type: ignore[arg-type]

    def at(self, logs: Tensor) -> Tensor:
        columns = logs[self.columns] * self.sign
        totals = torch.einsum("grbc,gbc->grb", self.powers, (_ORDER * columns).exp())
        effect = (self.column_effect * (-2 * columns).exp()).sum(-1)[:, None] * self.row_effect
        if self.rows is not None:
            totals = (totals * (_ORDER * logs[self.rows]).exp()).sum()
            effect = effect * (-2 * logs[self.rows]).exp()
        return (totals ** (2 / _ORDER) * effect).sum() * self.unit**2


class _Measures:
    """For each channel of each value: its largest size, its power and its effect on the outputs."""

    def __init__(self, shapes: Mapping[Node, Sequence[int]], by_row: set[Node]) -> None:
        self._shapes, self._by_row, self._dice = shapes, by_row, torch.Generator().manual_seed(0)
        self.power, self.effect = (defaultdict[Node, Tensor](_zero) for _ in range(2))
        self._largest = defaultdict[Node, list[Tensor]](list)  # in each call
        self.rows = defaultdict[Node, list[tuple[Tensor, Tensor]]](list)
        self.signed = set[Node]()

    def observe(self, node: Node, value: Tensor, effect: Tensor) -> None:
        shape = self._shapes[node]
        if not value.numel() or any(
            n not in (1, m) for n, m in zip(shape, value.shape, strict=True)
        ):
            return
        value, effect = (x[None] for x in (value.where(real_part(value), 0), effect))
        others = [0, *(axis for axis, size in enumerate(shape, 1) if size == 1)]
        self._largest[node].append(value.abs().amax(others).flatten())
        self.power[node] = self.power[node] + value.square().mean(others).flatten()
        self.effect[node] = self.effect[node] + effect.sum(others).flatten()
        self.signed |= {node} if value.min() < 0 else set()
        if node in self._by_row:
            value, effect = value.flatten(0, -2), effect.flatten(0, -2).sum(1)
            picked = torch.randint(len(value), (4,), generator=self._dice)
            self.rows[node].append((value[picked].abs(), effect[picked]))

    def largest(self, node: Node) -> Tensor:
        """To expect on other data, where a channel that was quiet here may not be.

        So each is raised towards the largest of all, by as much as the calls disagree.
        """
        each = torch.stack(self._largest[node])
        top = each.max().clamp(min=1e-30)
        logs = torch.stack([x.amax(0) / top for x in each.chunk(2)]).clamp(min=1e-3).log()
        alike = logs.corrcoef().min().nan_to_num(0).clamp(min=0) if logs.shape[1] > 1 else 0
        return (logs.amax(0) * alike**_CAUTION).exp() * top


def _zero() -> Tensor:
    return torch.zeros(1)


def equalization(
    editor: Editor, schemes: Mapping[Origin, Scheme], calls: Sequence[Call], shared: Shared
) -> Callable[[Editor], None] | None:
    """The pass that moves the scales in a copy of this canonical graph, if any can move."""
    channels = Channels(editor, shared, calls[0])
    noises = list(_noises(editor, channels, schemes, calls))
    if not noises:
        return None
    factors = _least_noise(noises, len(channels.group))[channels.group].exp()
    positions = {node: at for at, node in enumerate(editor.graph.nodes)}
    changes = [
        (positions[each.user], each.position, factors[each.grows], factors[each.shrinks])
        for each in channels.scaled
        if channels.group[each.grows].any() or channels.group[each.shrinks].any()
    ]

    def move_scales(editor: Editor) -> None:
        nodes = list(editor.graph.nodes)
        for at, position, grows, shrinks in changes:
            data = editor.constants[arg(nodes[at], position)]
            scaled = (data * (grows / shrinks)).reshape(data.shape)
            nodes[at].update_arg(position, editor.constant(scaled))

    return move_scales


def _least_noise(noises: Sequence[_Noise], count: int) -> Tensor:
    logs = torch.zeros(count, requires_grad=True)
    descent = torch.optim.Adam([logs], _PACE, betas=(0.8, 0.9), eps=1e-12)
    pace = torch.optim.lr_scheduler.LinearLR(descent, 1, 0.05, _STEPS)
    for _ in range(_STEPS):
        with torch.enable_grad():
            descent.zero_grad()
            torch.stack([noise.at(logs) for noise in noises]).sum().log().backward()
        logs.grad.nan_to_num_(0, 0, 0)[FIXED] = 0  # type: ignore[union-attr]
        descent.step()
        pace.step()
        logs.data.clamp_(-_MOST_LOG, _MOST_LOG)
    return logs.detach()


def _noises(
    editor: Editor, channels: Channels, schemes: Mapping[Origin, Scheme], calls: Sequence[Call]
) -> Iterator[_Noise]:
    def scheme_of(node: Node) -> Scheme:
        return schemes.get(node.meta.get("origin"), Scheme("host"))  # type: ignore[arg-type]

    free = {n: channels.group[x] for n, x in channels.numbers.items() if channels.group[x].any()}
    layers = [
        each
        for each in channels.scaled
        if each.user.target in LAYERS and each.position == 1 and scheme_of(each.user).weights
        if each.user in free or arg(each.user) in free
    ]
    shapes = {node: list(numbers.shape) for node, numbers in free.items()}
    for layer in (each.user for each in layers):
        for node in (layer, arg(layer)):
            axes = enumerate(node.meta["val"].shape)
            shapes.setdefault(node, [n if at == channel_axis(layer) else 1 for at, n in axes])
    by_row = {arg(x.user) for x in layers if scheme_of(x.user).dynamic and arg(x.user) in free}
    measures = _Measures(shapes, by_row)
    observe_effects(editor, calls if shapes else (), shapes, measures.observe)
    for node in (each for each in free if each in measures.effect):
        numbers, effect = free[node].reshape(1, 1, -1), measures.effect[node].reshape(1, 1, -1)
        user = sole_user(node)
        is_fused = node.target in MOVEMENT or (user and user.target is aten.clamp.default)
        kinds = [kind for n in (node, *node.users) if (kind := scheme_of(n).activations)]
        if kinds and not is_fused:
            steps = 2 ** (torch.iinfo(kinds[0].dtype).bits - (node in measures.signed))
            sizes = measures.largest(node).reshape(1, 1, 1, -1)
            yield _Noise.of(sizes, steps, numbers, effect, torch.ones(1))
        if node in by_row and numbers.numel() == node.meta["val"].shape[-1]:
            sizes, of_rows = (torch.cat(each) for each in zip(*measures.rows[node], strict=True))
            shares = (of_rows / of_rows.sum().clamp(min=1e-30))[:, None]
            yield _Noise.of(sizes[None, :, None], 128, numbers, effect, shares)
    for each in layers:
        weights = schemes[origin_of(each.user)].weights
        if weights and each.user in measures.effect and arg(each.user) in measures.power:
            power = measures.power[arg(each.user)] / len(calls)
            data = editor.constants[arg(each.user, 1)]
            yield from _of_weight(each, data, weights, channels, power, measures.effect[each.user])


def _of_weight(
    layer: Scaled, data: Tensor, weights: Weights, channels: Channels, power: Tensor, effect: Tensor
) -> Iterator[_Noise]:
    (outputs, inputs), groups = data.shape[:2], arg(layer.user, 8) if data.ndim > 2 else 1
    if power.numel() != groups * inputs:
        return  # Its input's channels are numbered along other axes too.
    blocks = inputs // weights.block_size if weights.granularity == "block" else 1
    data, effect = (
        data.reshape(groups, outputs // groups, inputs, -1),
        effect.reshape(groups, -1, 1),
    )
    rows, read = None, layer.shrinks.flatten(1)[:: outputs // groups]
    if weights.granularity == "tensor":
        rows = channels.group[layer.grows].reshape(groups, -1, 1)
    elif (stride := outputs // groups // _ROWS) > 1:
        # A sample of the rows will do, since their own factors change nothing.
        picked = effect[:, ::stride]
        data, effect = data[:, ::stride], picked * (effect.sum() / picked.sum().clamp(min=1e-30))
    yield _Noise.of(
        data.abs().amax(-1).unflatten(-1, (blocks, -1)),
        2 ** (weights.bits - 1),
        channels.group[read].reshape(groups, blocks, -1),
        power.reshape(groups, blocks, -1) * data.shape[-1],
        effect,
        sign=-1,
        rows=rows,
    )
