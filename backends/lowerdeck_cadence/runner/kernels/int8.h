/* Kernels on int8 tensors with one scale each, in integer arithmetic alone. */
#ifndef LD_INT8_H
#define LD_INT8_H

#include "walk.h"

/* A sum becomes sum * multiplier / 2^shift + zero_point, rounded and saturated. */
typedef struct {
  int32_t multiplier, shift, zero_point;
} ld_rescale;

typedef struct {
  int32_t zero_point[2];
  int32_t factor[2]; /* only the sum has these */
  ld_rescale result;
} ld_int8_pair;

/* out, a, b; the options are an ld_int8_pair. */
ld_row_function ld_add_int8, ld_mul_int8;
/* out, x */
ld_row_function ld_relu_int8;
/* out, a, b, int32 bias. The row is one dot product. */
ld_row_function ld_dot_int8;

/* Steps are in elements, of the output, the input and the weight. */
typedef struct {
  int32_t output, input, taps, stride, padding, dilation;
  int32_t step[3];
} ld_int8_axis;

typedef struct {
  ld_axis batch, groups, outputs, inputs; /* the last two are the channels of one group */
  ld_int8_axis rows, columns;
  ld_int8_pair numbers;
} ld_int8_window;

ld_status ld_convolution_int8(const ld_int8_window *layer, int8_t *out, const int8_t *x,
                              const int8_t *weight, const int32_t *bias);
ld_status ld_max_pool_int8(const ld_int8_window *layer, int8_t *out, const int8_t *x);

#endif
