"""A backend for an imaginary accelerator. This file must import quickly, and so without torch."""

from lowerdeck.registry import Backend

DELEGATE_ID = "ToyBackend"

BACKEND = Backend(
    name="toy",
    targets={"toy-fp32": "An imaginary accelerator for linear layers and arithmetic"},
    target_class="lowerdeck_toy.target:ToyTarget",
    loaders={DELEGATE_ID: "lowerdeck_toy.simulator:load"},
    flows="lowerdeck_toy.flows",
)
__getattr__ = BACKEND.exported
