/* Quantization, with the rounding of ExecuTorch's kernels: ties go to even. */
#ifndef LD_QUANTIZE_H
#define LD_QUANTIZE_H

#include "walk.h"

typedef struct {
  float scale;
  int32_t zero_point, low, high;
} ld_encoding;

/* out, x; the options are an ld_encoding. The suffix is the quantized type. */
ld_row_function ld_quantize_per_tensor_i8, ld_dequantize_per_tensor_i8;
ld_row_function ld_quantize_per_tensor_u8, ld_dequantize_per_tensor_u8;
ld_row_function ld_quantize_per_tensor_i16, ld_dequantize_per_tensor_i16;
ld_row_function ld_quantize_per_tensor_u16, ld_dequantize_per_tensor_u16;
ld_row_function ld_quantize_per_tensor_i32, ld_dequantize_per_tensor_i32;

/* out, x, float scales, int32 zero points; only the bounds come from the ld_encoding. */
ld_row_function ld_quantize_per_channel_i8, ld_dequantize_per_channel_i8;
ld_row_function ld_quantize_per_channel_u8, ld_dequantize_per_channel_u8;
ld_row_function ld_quantize_per_channel_i16, ld_dequantize_per_channel_i16;
ld_row_function ld_quantize_per_channel_u16, ld_dequantize_per_channel_u16;
ld_row_function ld_quantize_per_channel_i32, ld_dequantize_per_channel_i32;

#endif
