#include "int8.h"

/* Ties go to even, as in the float kernels. */
static inline int8_t rescaled(int32_t sum, const ld_rescale *to) {
  const int64_t product = (int64_t)sum * to->multiplier, half = (int64_t)1 << (to->shift - 1);
  const int64_t steps = (product + half - 1 + (product >> to->shift & 1)) >> to->shift;
  const int64_t result = steps + to->zero_point;
  return (int8_t)(result < INT8_MIN ? INT8_MIN : result > INT8_MAX ? INT8_MAX : result);
}

#define ELEMENTWISE(name, second, expression)                                  \
  LD_ROW(name) {                                                               \
    const ld_int8_pair p = *(const ld_int8_pair *)row->options;                \
    LD_EACH(i) {                                                               \
      const int32_t a = LD_AT(int8_t, 1, i) - p.zero_point[0], b = (second);   \
      LD_AT(int8_t, 0, i) = rescaled((expression), &p.result);                 \
    }                                                                          \
    return LD_OK;                                                              \
  }

ELEMENTWISE(ld_add_int8, LD_AT(int8_t, 2, i) - p.zero_point[1], a * p.factor[0] + b * p.factor[1])
ELEMENTWISE(ld_mul_int8, LD_AT(int8_t, 2, i) - p.zero_point[1], a * b)
ELEMENTWISE(ld_relu_int8, 0, a > b ? a : b)

static inline int32_t dot(const int8_t *a, int32_t a_step, const int8_t *b, int32_t b_step,
                          int32_t count, int32_t a_zero, int32_t b_zero) {
  int32_t sum = 0;
  for (int32_t i = 0; i < count; i++) sum += (a[i * a_step] - a_zero) * (b[i * b_step] - b_zero);
  return sum;
}

LD_ROW(ld_dot_int8) {
  const ld_int8_pair *p = row->options;
  const int32_t sum = dot((int8_t *)row->start[1], row->step[1], (int8_t *)row->start[2],
                          row->step[2], row->count, p->zero_point[0], p->zero_point[1]);
  LD_AT(int8_t, 0, 0) = rescaled(sum + LD_AT(int32_t, 3, 0), &p->result);
  return LD_OK;
}

/* The taps of one window that lie inside the input, and the offsets of the first of them. */
typedef struct {
  int32_t count, out, x, weight;
} span;

static inline span span_at(const ld_int8_axis *axis, int32_t position) {
  int32_t at = position * axis->stride - axis->padding, first = 0, end = axis->taps;
  for (; at < 0; at += axis->dilation) first++;
  while (end > first && at + (end - 1 - first) * axis->dilation >= axis->input) end--;
  return (span){end - first, position * axis->step[0], at * axis->step[1], first * axis->step[2]};
}

#define EACH_WINDOW(l)                                                          \
  for (int32_t n = 0; n < (l)->batch.size; n++)                                 \
    for (int32_t i = 0; i < (l)->rows.output; i++)                              \
      for (int32_t j = 0; j < (l)->columns.output; j++)

static inline int32_t window_sum(const ld_int8_window *l, span down, span across, const int8_t *x,
                                 const int8_t *weight) {
  const int32_t x_zero = l->numbers.zero_point[0], weight_zero = l->numbers.zero_point[1];
  const int32_t x_across = l->columns.step[1] * l->columns.dilation;
  int32_t sum = 0;
  for (int32_t i = 0; i < down.count; i++) {
    const int8_t *a = x + i * l->rows.step[1] * l->rows.dilation, *b = weight + i * l->rows.step[2];
    if (l->inputs.size == 1) {
      sum += dot(a, x_across, b, l->columns.step[2], across.count, x_zero, weight_zero);
      continue;
    }
    for (int32_t j = 0; j < across.count; j++) {
      sum += dot(a + j * x_across, l->inputs.step[1], b + j * l->columns.step[2], l->inputs.step[2],
                 l->inputs.size, x_zero, weight_zero);
    }
  }
  return sum;
}

ld_status ld_convolution_int8(const ld_int8_window *l, int8_t *out, const int8_t *x,
                              const int8_t *weight, const int32_t *bias) {
  EACH_WINDOW(l) {
    const span down = span_at(&l->rows, i), across = span_at(&l->columns, j);
    const int inside = down.count > 0 && across.count > 0;
    int8_t *to = out + n * l->batch.step[0] + down.out + across.out;
    for (int32_t group = 0, channel = 0; group < l->groups.size; group++) {
      const int32_t from = n * l->batch.step[1] + group * l->groups.step[1] + down.x + across.x;
      for (int32_t k = 0; k < l->outputs.size; k++, channel++) {
        const int32_t taps = channel * l->outputs.step[2] + down.weight + across.weight;
        const int32_t sum = inside ? window_sum(l, down, across, x + from, weight + taps) : 0;
        to[channel * l->outputs.step[0]] = rescaled(sum + bias[channel], &l->numbers.result);
      }
    }
  }
  return LD_OK;
}

ld_status ld_max_pool_int8(const ld_int8_window *l, int8_t *out, const int8_t *x) {
  EACH_WINDOW(l) {
    const span down = span_at(&l->rows, i), across = span_at(&l->columns, j);
    for (int32_t channel = 0; channel < l->groups.size; channel++) {
      const int32_t from = n * l->batch.step[1] + channel * l->groups.step[1] + down.x + across.x;
      int8_t best = INT8_MIN;
      for (int32_t a = 0; a < down.count; a++) {
        for (int32_t b = 0; b < across.count; b++) {
          const int8_t value = x[from + a * l->rows.step[1] * l->rows.dilation +
                                 b * l->columns.step[1] * l->columns.dilation];
          if (value > best) best = value;
        }
      }
      out[n * l->batch.step[0] + channel * l->groups.step[0] + down.out + across.out] = best;
    }
  }
  return LD_OK;
}
