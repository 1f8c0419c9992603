"""VGF: TOSA graphs as Vulkan data graphs, for the neural accelerators in Arm's GPUs."""

BACKEND_ID = "VgfBackend"
TARGETS = ("vgf-fp32", "vgf-int8")
