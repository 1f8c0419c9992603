"""Cadence's rules, by family of op."""

from lowerdeck_cadence.rules.elementwise import ELEMENTWISE_RULES
from lowerdeck_cadence.rules.layers import LAYER_RULES

RULES = ELEMENTWISE_RULES.extended_with(LAYER_RULES)
