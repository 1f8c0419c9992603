"""QNN's rules, by family of op."""

from lowerdeck_qnn.rules.elementwise import ELEMENTWISE_RULES
from lowerdeck_qnn.rules.indexing import INDEXING_RULES
from lowerdeck_qnn.rules.layers import LAYER_RULES
from lowerdeck_qnn.rules.movement import MOVEMENT_RULES
from lowerdeck_qnn.rules.reductions import REDUCTION_RULES

RULES = ELEMENTWISE_RULES.extended_with(
    LAYER_RULES, REDUCTION_RULES, MOVEMENT_RULES, INDEXING_RULES
)
