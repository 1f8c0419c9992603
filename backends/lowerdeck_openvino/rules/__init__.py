"""OpenVINO's rules."""

from lowerdeck_openvino.rules.elementwise import ELEMENTWISE_RULES
from lowerdeck_openvino.rules.layers import LAYER_RULES
from lowerdeck_openvino.rules.movement import MOVEMENT_RULES
from lowerdeck_openvino.rules.reductions import REDUCTION_RULES

RULES = ELEMENTWISE_RULES.extended_with(LAYER_RULES, MOVEMENT_RULES, REDUCTION_RULES)
