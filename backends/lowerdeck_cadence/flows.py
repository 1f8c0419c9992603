"""Cadence's flows in the conformance suite."""

from lowerdeck.suite.flows import QUANTIZED_DB, TargetFlow

FLOWS = [TargetFlow(name="cadence-int8", quantized=True, tolerance_db=QUANTIZED_DB)]
