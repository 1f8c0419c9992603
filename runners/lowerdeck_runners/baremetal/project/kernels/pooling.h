/* Pooling over dense planes. */
#ifndef LD_POOLING_H
#define LD_POOLING_H

#include "tensor.h"

/* A kernel of zero makes the windows adaptive. */
typedef struct {
  int32_t input, output, kernel, stride, padding, dilation;
} ld_pool_axis;

typedef struct {
  int32_t planes;
  ld_pool_axis rows, columns;
  int32_t counts_padding;
  int32_t divisor; /* zero for the window's size */
} ld_pool;

ld_status ld_max_pool_f32(const ld_pool *pool, float *out, int64_t *positions, const float *x);
ld_status ld_average_pool_f32(const ld_pool *pool, float *out, const float *x);

#endif
