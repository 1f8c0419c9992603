"""Arm's rules, by family of op."""

from lowerdeck_arm.rules.elementwise import ELEMENTWISE_RULES
from lowerdeck_arm.rules.layers import LAYER_RULES
from lowerdeck_arm.rules.logic import LOGIC_RULES
from lowerdeck_arm.rules.movement import MOVEMENT_RULES
from lowerdeck_arm.rules.normalization import NORMALIZATION_RULES

RULES = ELEMENTWISE_RULES.extended_with(
    LAYER_RULES, LOGIC_RULES, MOVEMENT_RULES, NORMALIZATION_RULES
)
