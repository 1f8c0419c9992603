"""Core ML's rules, by family of op."""

from lowerdeck_coreml.rules.elementwise import ELEMENTWISE_RULES
from lowerdeck_coreml.rules.layers import LAYER_RULES
from lowerdeck_coreml.rules.movement import MOVEMENT_RULES

RULES = ELEMENTWISE_RULES.extended_with(MOVEMENT_RULES, LAYER_RULES)
