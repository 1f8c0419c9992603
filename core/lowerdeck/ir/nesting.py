"""Turns regions back into PyTorch's control-flow ops, whose bodies are graphs apart."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from lowerdeck.ir.nodes import arg, aten, is_tensor, map_nested
from lowerdeck.ir.program import results as results_of
from lowerdeck.ir.program import sync_signature
from lowerdeck.ir.regions import CLOSERS, Region, Regions, has_regions, merge

_higher = torch.ops.higher_order


def nest_regions(program: ExportedProgram) -> ExportedProgram:
    if has_regions(program.graph):
        regions = Regions(program.graph)
        scope = _Scope(regions, program.graph_module)
        scope.write(regions.top)
        program.graph_module.graph = scope.graph
        sync_signature(program)
    return program


class _Scope:
    """One graph that is being written, with its copy of each value of the flat graph."""

    def __init__(self, regions: Regions, module: torch.nn.Module) -> None:
        self._regions, self._module, self.graph = regions, module, Graph()
        self._values: dict[Node, Any] = {}

    def write(self, region: Region) -> None:
        for node in region.nodes:
            if node.target in CLOSERS:
                self._values[node] = self._cond(node) if node.target is merge else self._loop(node)
            elif node.target is operator.getitem and isinstance(self._values[arg(node)], list):
                self._values[node] = self._values[arg(node)][arg(node, 1)]
            else:
                self._values[node] = self.graph.node_copy(node, self._values.__getitem__)

    def _cond(self, closer: Node) -> list[Node]:
        outer, sides = self._regions.reads(closer), self._regions.closed_by(closer)
        bodies = [self._body(each, [], outer, arg(each.opener, 2)) for each in sides]  # type: ignore[arg-type]
        test = arg(sides[0].opener)  # type: ignore[arg-type]
        arguments = (self._read(test), *bodies, tuple(self._read(outer)))
        return self._call(_higher.cond, arguments, closer, closer.meta["val"])

    def _loop(self, closer: Node) -> list[Node]:
        (region,), results = self._regions.closed_by(closer), closer.meta["val"]
        assert region.opener is not None
        opened: Any = region.opener.args
        test, first, rows, fixed = opened
        own = region.opener.meta["val"][1:][: len(first) + len(rows)]
        inside = [s for node in region.nodes for s in self._regions.reads(node)]
        read = {*fixed, *inside, *(x for x in region.results if isinstance(x, Node))}
        outer = [node for node in self._regions.reads(closer) if node in read]
        if rows:
            body = self._body(region, own, outer, fixed)
            given = [self._read(each) for each in ([*first], [*rows], tuple(outer))]
            op, arguments = (_higher.scan, given) if first else (_higher.map_impl, given[1:])
            return self._call(op, (body, *arguments), closer, results)
        # The test's result is carried along with the values.
        flag = test.meta["val"]
        body = self._body(region, [flag, *own], outer, fixed, skipped=1)
        asking = _Scope(self._regions, torch.nn.Module())
        likes = [flag, *own, *(node.meta["val"] for node in outer)]
        asked = self._holder(asking, [asking._input(like) for like in likes][:1])
        asking.graph.output_node().args = (results_of(asking.graph)[0],)  # PyTorch wants no tuple.
        arguments = [asked, body, tuple(self._read([test, *first])), tuple(self._read(outer))]
        return self._call(_higher.while_loop, arguments, closer, [flag, *results])[1:]

    def _body(
        self, region: Region, own: Any, outer: Sequence[Node], fixed: Any, skipped: int = 0
    ) -> Node:
        """It takes values like `own`, and then `outer`."""
        assert region.opener is not None
        inner = _Scope(self._regions, torch.nn.Module())
        inputs = [inner._input(like) for like in own]
        inner._values |= {node: inner._input(node.meta["val"]) for node in outer}
        inner._values[region.opener] = [None, *inputs[skipped:], *inner._read(fixed)]
        inner.write(region)
        return self._holder(inner, inner._read(region.results))

    def _holder(self, inner: "_Scope", results: Sequence[Any]) -> Node:
        returned: list[Any] = []
        for result in results:
            returned.append(inner._apart(result, returned))
        inner.graph.output(tuple(returned))
        name = f"body_{sum(isinstance(x, GraphModule) for x in self._module.children())}"
        self._module.add_module(name, _LazyGraphModule(inner._module, inner.graph))
        return self.graph.create_node("get_attr", name)

    def _apart(self, result: Any, earlier: Sequence[Any]) -> Any:
        """A body may not return an input, which a loop overwrites, or one value twice."""
        root = result
        while is_tensor(root) and root.target in (aten.view_copy.default, aten.reshape.default):
            root = arg(root)
        if not (is_tensor(root) and (root.op == "placeholder" or result in earlier)):
            return result
        clone = self.graph.call_function(aten.clone.default, (result,))
        clone.meta["val"] = result.meta["val"]
        return clone

    def _input(self, like: Any) -> Node:
        node = self.graph.placeholder("operand")
        node.target, node.meta["val"] = node.name, like
        return node

    def _call(self, op: Any, arguments: Any, closer: Node, results: Sequence[Any]) -> list[Node]:
        node = self.graph.call_function(op, tuple(arguments))
        node.meta = closer.meta | {"val": list(results)}
        items = [self.graph.call_function(operator.getitem, (node, n)) for n in range(len(results))]
        for item, like in zip(items, results, strict=True):
            item.meta = closer.meta | {"val": like}
        return items

    def _read(self, arguments: Any) -> Any:
        return map_nested(lambda x: self._values[x] if isinstance(x, Node) else x, arguments)
