"""What quantization needs from the stage that has placed the ops."""

from collections.abc import Container
from typing import Protocol

from torch.fx import Node

from lowerdeck.formats.schemes import Scheme
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.editor import Editor


class Placer(Protocol):
    editor: Editor
    targets: Targets

    @property
    def host(self) -> Container[str]:
        """The names of the host's kernels."""

    def host_takes(self, node: Node) -> bool: ...

    def schemes(self, node: Node) -> list[Scheme]:
        """The schemes that the user's choices allow for this node, best first."""

    def refusal(self, node: Node, scheme: Scheme, planned: bool = True) -> str | None:
        """Why the target does not take the node as it stands, or None if it does."""
