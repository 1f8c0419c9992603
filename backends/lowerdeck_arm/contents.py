"""Counts the ops in a TOSA graph or in a command stream, for `lowerdeck inspect`."""

from collections import Counter

from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

from lowerdeck.execute.hybrid import DelegateSite
from lowerdeck_arm import simulator
from lowerdeck_arm.blob import Blob


def tosa_ops(site: DelegateSite) -> Counter[str]:
    names = {code: name for name, code in vars(Op).items() if name.isupper()}
    block = TosaGraph.GetRootAs(site.blob).Regions(0).Blocks(0)
    found = (names[block.Operators(at).Op()] for at in range(block.OperatorsLength()))
    return Counter(name for name in found if not name.startswith("CONST"))


def npu_operations(site: DelegateSite) -> Counter[str]:
    return simulator.operations_in(Blob.unpack(site.blob).commands)
