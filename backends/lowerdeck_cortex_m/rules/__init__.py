"""The Cortex-M rules, by family of op."""

from lowerdeck.kernel_calls import MOVEMENT_RULES
from lowerdeck_cortex_m.rules.elementwise import ELEMENTWISE_RULES
from lowerdeck_cortex_m.rules.layers import LAYER_RULES
from lowerdeck_cortex_m.rules.windows import WINDOW_RULES

RULES = MOVEMENT_RULES.extended_with(ELEMENTWISE_RULES, LAYER_RULES, WINDOW_RULES)
