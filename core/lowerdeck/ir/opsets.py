"""The families of canonical ops that several passes and backends ask about."""

from lowerdeck.ir.nodes import ForeignOp, aten

# Ops that only rearrange or pick elements, whatever their type.
MOVEMENT = frozenset(
    {aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.expand.default}
)
# Ops whose second argument is a weight, and whose third is a bias.
LAYERS = (aten.convolution.default, aten.linear.default)
# Ops that do far more arithmetic than they move data.
HEAVY = (*LAYERS, aten.matmul.default)
RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
NORMS = (aten.layer_norm.default, aten.group_norm.default, aten.rms_norm.default)
REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default, aten.amin.default)
NMS = ForeignOp("torchvision.nms.default")
SIZE_ASSERTIONS = (
    aten._assert_scalar.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
# By the number of spatial dimensions.
ADAPTIVE_AVERAGES = {2: aten._adaptive_avg_pool2d.default, 3: aten._adaptive_avg_pool3d.default}
AVERAGE_POOLS = {2: aten.avg_pool2d.default, 3: aten.avg_pool3d.default}
MAX_POOLS = {2: aten.max_pool2d.default, 3: aten.max_pool3d.default}
PERIODIC = (aten.sin.default, aten.cos.default, aten.tan.default)
