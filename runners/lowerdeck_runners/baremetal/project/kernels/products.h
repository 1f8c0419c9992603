/* Matrix products and convolutions. Both add to an output that already holds the bias. */
#ifndef LD_PRODUCTS_H
#define LD_PRODUCTS_H

#include "walk.h"

/* out += a * b. Where the output's step is zero, the row is a dot product. */
ld_row_function ld_multiply_add_f32, ld_multiply_add_i64;

/* One spatial axis. Tap t joins position p of the coarse tensor to position
 * p * stride + t * dilation - padding of the fine one, which is the input unless transposed. */
typedef struct {
  int32_t coarse, fine, taps, stride, padding, dilation;
  int32_t step[3]; /* of the output, the input and the weight */
} ld_window_axis;

typedef struct {
  int32_t transposed;
  ld_axis channels[4]; /* batch, group, output and input channel */
  ld_window_axis space[3];
} ld_convolution;

ld_status ld_convolution_f32(const ld_convolution *layer, float *out, const float *x,
                             const float *weight);

#endif
