"""Arm's rules, by family of op."""

from lowerdeck_arm.rules.division import DIVISION_RULES
from lowerdeck_arm.rules.elementwise import ELEMENTWISE_RULES
from lowerdeck_arm.rules.indexing import INDEXING_RULES
from lowerdeck_arm.rules.layers import LAYER_RULES
from lowerdeck_arm.rules.logic import LOGIC_RULES
from lowerdeck_arm.rules.movement import MOVEMENT_RULES
from lowerdeck_arm.rules.normalization import NORMALIZATION_RULES
from lowerdeck_arm.rules.permutes import PERMUTE_RULES
from lowerdeck_arm.rules.ranking import RANKING_RULES
from lowerdeck_arm.rules.shifts import SHIFT_RULES

RULES = ELEMENTWISE_RULES.extended_with(
    DIVISION_RULES,
    INDEXING_RULES,
    LAYER_RULES,
    LOGIC_RULES,
    MOVEMENT_RULES,
    NORMALIZATION_RULES,
    PERMUTE_RULES,
    RANKING_RULES,
    SHIFT_RULES,
)
