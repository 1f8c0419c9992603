"""The backend's flow in the conformance suite."""

from lowerdeck.suite import TargetFlow

FLOWS = [TargetFlow(name="toy-fp32")]
