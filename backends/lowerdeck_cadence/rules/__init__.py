"""Cadence's rules, by family of op."""

from lowerdeck.kernel_calls import MOVEMENT_RULES
from lowerdeck_cadence.rules.elementwise import ELEMENTWISE_RULES
from lowerdeck_cadence.rules.layers import LAYER_RULES

RULES = MOVEMENT_RULES.extended_with(ELEMENTWISE_RULES, LAYER_RULES)
