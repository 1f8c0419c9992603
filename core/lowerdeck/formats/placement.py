"""Where each node runs, as recorded in its metadata."""

import operator
from dataclasses import dataclass

from torch.fx import Node

from lowerdeck.formats.schemes import Scheme
from lowerdeck.ir import ops
from lowerdeck.ir.nodes import arg, is_size, sole_user

# Each of these is a part of whichever op reads it.
ATTACHED = (ops.DEQUANTIZE_CONSTANT, ops.FAKE_QUANTIZE_ROWS)
CONVERSIONS = (ops.FAKE_QUANTIZE, ops.DEQUANTIZE)


@dataclass(frozen=True)
class Placement:
    """Where one node runs: on a target in some scheme, or on the host for some reason."""

    scheme: Scheme | None = None
    reason: str = ""
    is_fused: bool = False  # it is a part of the op before it


_KEY, _UNPLACED = "placement", Placement()


def placement_of(node: Node) -> Placement:
    """Each of several results is a part of its op, if the target has that."""
    if node.target is operator.getitem and on_target(source := arg(node)):
        return Placement(scheme_of(source), is_fused=True)
    return node.meta.get(_KEY, _UNPLACED)


def is_op(node: Node) -> bool:
    """Whether the node does work of its own, on the target or on the host."""
    if node.op != "call_function" or node.target in ATTACHED or node.target is operator.getitem:
        return False
    return not (is_size(node) or is_fused(node))


def is_placed(node: Node) -> bool:
    return _KEY in node.meta


def on_target(node: Node) -> bool:
    return placement_of(node).scheme is not None


def on_host(node: Node) -> bool:
    return is_placed(node) and not on_target(node)


def scheme_of(node: Node) -> Scheme:
    return (arg(node) if node.target is operator.getitem else node).meta[_KEY].scheme


def is_half(node: Node) -> bool:
    """Whether the op is on the target, and computes in fp16 there."""
    return on_target(node) and scheme_of(node).half


def host_reason(node: Node) -> str:
    return node.meta[_KEY].reason


def put_on_target(node: Node, scheme: Scheme) -> None:
    """Place an op, and whatever is fused into it."""
    for member in with_fused(node):
        if member.target is not operator.getitem:
            member.meta[_KEY] = Placement(scheme, is_fused=is_fused(member))


def put_on_host(node: Node, reason: str) -> None:
    for member in with_fused(node):
        if member.target is not operator.getitem:
            member.meta[_KEY] = Placement(reason=reason)


def forget(node: Node) -> None:
    node.meta.pop(_KEY, None)


def fuse(node: Node, into: Node) -> None:
    """Make a clamp or a quantize a part of the op before it."""
    node.meta[_KEY] = Placement(scheme_of(into), is_fused=True)


def is_fused(node: Node) -> bool:
    return placement_of(node).is_fused


def fused_after(node: Node) -> Node | None:
    user = sole_user(node)
    return user if user is not None and is_fused(user) else None


def has_several_results(node: Node) -> bool:
    return isinstance(node.meta.get("val"), list | tuple)


def with_fused(node: Node) -> list[Node]:
    if has_several_results(node):
        return [node, *(sorted(node.users) if on_target(node) else ())]
    members = [node]
    while following := fused_after(members[-1]):
        members.append(following)
    return members


def last_fused(node: Node) -> Node:
    """The node whose value is the output of the op that starts at `node`."""
    return with_fused(node)[-1]


def converts_an_edge(node: Node) -> bool:
    """Whether it quantizes one of the model's inputs, or dequantizes one of its outputs."""
    if node.target is ops.FAKE_QUANTIZE:
        return arg(node).op == "placeholder"
    return node.target is ops.DEQUANTIZE and any(user.op == "output" for user in node.users)
