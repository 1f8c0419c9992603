#include "pooling.h"

#include <math.h>

typedef struct {
  int32_t first, end; /* inside the input */
  int32_t padded;     /* the length with padding */
} window;

static window window_at(const ld_pool_axis *axis, int32_t position) {
  if (axis->kernel == 0) {
    const int32_t first = position * axis->input / axis->output;
    const int32_t end = ((position + 1) * axis->input + axis->output - 1) / axis->output;
    return (window){first, end, end - first};
  }
  int32_t first = position * axis->stride - axis->padding;
  int32_t end = first + (axis->kernel - 1) * axis->dilation + 1;
  if (end > axis->input + axis->padding) end = axis->input + axis->padding;
  const int32_t padded = end - first;
  while (first < 0) first += axis->dilation;
  return (window){first, end < axis->input ? end : axis->input, padded};
}

ld_status ld_max_pool_f32(const ld_pool *pool, float *out, int64_t *positions, const float *x) {
  const int32_t width = pool->columns.input;
  for (int32_t plane = 0; plane < pool->planes; plane++, x += pool->rows.input * width) {
    for (int32_t row = 0; row < pool->rows.output; row++) {
      const window down = window_at(&pool->rows, row);
      for (int32_t column = 0; column < pool->columns.output; column++) {
        const window across = window_at(&pool->columns, column);
        float best = -INFINITY;
        int32_t position = down.first * width + across.first;
        for (int32_t i = down.first; i < down.end; i += pool->rows.dilation) {
          for (int32_t j = across.first; j < across.end; j += pool->columns.dilation) {
            const float value = x[i * width + j];
            if (value > best || isnan(value)) best = value, position = i * width + j;
          }
        }
        *out++ = best;
        *positions++ = position;
      }
    }
  }
  return LD_OK;
}

ld_status ld_average_pool_f32(const ld_pool *pool, float *out, const float *x) {
  const int32_t width = pool->columns.input;
  for (int32_t plane = 0; plane < pool->planes; plane++, x += pool->rows.input * width) {
    for (int32_t row = 0; row < pool->rows.output; row++) {
      const window down = window_at(&pool->rows, row);
      for (int32_t column = 0; column < pool->columns.output; column++) {
        const window across = window_at(&pool->columns, column);
        float sum = 0;
        for (int32_t i = down.first; i < down.end; i++) {
          for (int32_t j = across.first; j < across.end; j++) sum += x[i * width + j];
        }
        const int32_t size = pool->counts_padding
                                 ? down.padded * across.padded
                                 : (down.end - down.first) * (across.end - across.first);
        *out++ = sum / (float)(pool->divisor ? pool->divisor : size);
      }
    }
  }
  return LD_OK;
}
