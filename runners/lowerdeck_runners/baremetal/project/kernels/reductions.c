#include "reductions.h"

#include <math.h>

#define FOLD(name, type, first, expression) \
  LD_ROW(ld_##name) {                       \
    type total = (first);                   \
    LD_EACH(i) {                            \
      const type x = LD_AT(type, 1, i);     \
      total = (type)(expression);           \
    }                                       \
    LD_AT(type, 0, 0) = total;              \
    return LD_OK;                           \
  }

FOLD(prod_f32, float, 1, total * x)
FOLD(amax_f32, float, -INFINITY, x > total || isnan(x) ? x : total)
FOLD(amin_f32, float, INFINITY, x < total || isnan(x) ? x : total)
FOLD(sum_i64, uint64_t, 0, total + x)
FOLD(prod_i64, uint64_t, 1, total * x)
FOLD(amax_i64, int64_t, INT64_MIN, x > total ? x : total)
FOLD(amin_i64, int64_t, INT64_MAX, x < total ? x : total)
FOLD(any_u8, uint8_t, 0, total | x)

/* Kahan's compensated sum: a plain one stops growing on long rows. */
typedef struct {
  float total, excess;
} running_sum;

static inline float accumulate(running_sum *sum, float x) {
  const float term = x - sum->excess, total = sum->total + term;
  sum->excess = isfinite(total) ? (total - sum->total) - term : 0;
  return sum->total = total;
}

static float sum_of(const ld_row *row) {
  running_sum sum = {0, 0};
  LD_EACH(i) accumulate(&sum, LD_AT(float, 1, i));
  return sum.total;
}

static float squared_distance(const ld_row *row, float mean) {
  running_sum sum = {0, 0};
  LD_EACH(i) accumulate(&sum, (LD_AT(float, 1, i) - mean) * (LD_AT(float, 1, i) - mean));
  return sum.total;
}

static float peak_of(const ld_row *row) {
  float peak = -INFINITY;
  LD_EACH(i) peak = LD_AT(float, 1, i) > peak ? LD_AT(float, 1, i) : peak;
  return peak;
}

LD_ROW(ld_sum_f32) {
  LD_AT(float, 0, 0) = sum_of(row);
  return LD_OK;
}

LD_ROW(ld_mean_f32) {
  LD_AT(float, 0, 0) = sum_of(row) / (float)row->count;
  return LD_OK;
}

LD_ROW(ld_variance_f32) {
  const float mean = sum_of(row) / (float)row->count;
  LD_AT(float, 0, 0) = squared_distance(row, mean) / *(const float *)row->options;
  return LD_OK;
}

LD_ROW(ld_cumsum_f32) {
  running_sum sum = {0, 0};
  LD_EACH(i) LD_AT(float, 0, i) = accumulate(&sum, LD_AT(float, 1, i));
  return LD_OK;
}

LD_ROW(ld_cumsum_i64) {
  uint64_t total = 0;
  LD_EACH(i) LD_AT(uint64_t, 0, i) = total += LD_AT(uint64_t, 1, i);
  return LD_OK;
}

LD_ROW(ld_softmax_f32) {
  const float peak = peak_of(row);
  running_sum sum = {0, 0};
  LD_EACH(i) accumulate(&sum, LD_AT(float, 0, i) = expf(LD_AT(float, 1, i) - peak));
  LD_EACH(i) LD_AT(float, 0, i) /= sum.total;
  return LD_OK;
}

LD_ROW(ld_log_softmax_f32) {
  const float peak = peak_of(row);
  running_sum sum = {0, 0};
  LD_EACH(i) accumulate(&sum, expf(LD_AT(float, 1, i) - peak));
  const float logarithm = logf(sum.total);
  LD_EACH(i) LD_AT(float, 0, i) = LD_AT(float, 1, i) - peak - logarithm;
  return LD_OK;
}

LD_ROW(ld_normalize_f32) {
  const float mean = sum_of(row) / (float)row->count;
  const float variance = squared_distance(row, mean) / (float)row->count;
  const float gain = 1 / sqrtf(variance + *(const float *)row->options);
  LD_EACH(i) LD_AT(float, 0, i) = (LD_AT(float, 1, i) - mean) * gain;
  LD_AT(float, 2, 0) = mean;
  LD_AT(float, 3, 0) = gain;
  return LD_OK;
}

/* A NaN is the largest value. Where only one value is wanted, `largest` may be -1: the smallest,
 * unless there is a NaN, which is what min and argmin return. */
static inline int beats_f32(float a, float b, int32_t largest) {
  if (isnan(a) || isnan(b)) return largest ? !isnan(b) : !isnan(a);
  return largest > 0 ? a > b : a < b;
}

static inline int beats_i64(int64_t a, int64_t b, int32_t largest) {
  return largest > 0 ? a > b : a < b;
}

/* An insertion sort that keeps only the first `count` places. */
#define RANK(suffix, type)                                                                   \
  LD_ROW(ld_rank_##suffix) {                                                                 \
    const ld_ranking want = *(const ld_ranking *)row->options;                               \
    LD_EACH(i) {                                                                             \
      const type x = LD_AT(type, 1, i);                                                      \
      int32_t place = i < want.count ? i : want.count;                                       \
      for (; place > 0 && beats_##suffix(x, LD_AT(type, 0, place - 1), want.largest); place--) { \
        if (place == want.count) continue;                                                   \
        LD_AT(type, 0, place) = LD_AT(type, 0, place - 1);                                   \
        LD_AT(int64_t, 2, place) = LD_AT(int64_t, 2, place - 1);                             \
      }                                                                                      \
      if (place == want.count) continue;                                                     \
      LD_AT(type, 0, place) = x;                                                             \
      LD_AT(int64_t, 2, place) = i;                                                          \
    }                                                                                        \
    return LD_OK;                                                                            \
  }

RANK(f32, float)
RANK(i64, int64_t)
