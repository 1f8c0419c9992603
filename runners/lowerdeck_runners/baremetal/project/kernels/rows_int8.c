#include "rows_int8.h"

#define OPERANDS const ld_int8_operands p = *(const ld_int8_operands *)row->options
#define CENTRED(operand, i) (LD_AT(int8_t, operand + 1, i) - p.zero_point[operand])

LD_INLINE int32_t scaled(int32_t value, ld_factor by) {
  return ld_scaled(value, by.multiplier, by.shift);
}

#ifdef LD_HELIUM
LD_INLINE int32x4_t scaled_four(int32x4_t values, ld_factor by) {
  if (by.shift > 0) values = vqshlq_r_s32(values, by.shift);
  values = vqrdmulhq_n_s32(values, by.multiplier);
  if (by.shift >= 0) return values;
  return vrshlq_n_s32(vqaddq_s32(values, vshrq_n_s32(values, 31)), by.shift);
}

/* Does a dense row's whole vectors, of the centred operands a and b, and leaves `i` after them. */
#define VECTORS(i, expression)                                                                   \
  if (row->step[0] == 1 && row->step[1] == 1 && row->step[2] == 1) {                             \
    int8_t *out = (int8_t *)row->start[0];                                                       \
    const int8_t *first = (int8_t *)row->start[1], *second = (int8_t *)row->start[2];            \
    for (const int32_t end = row->count & ~3; i < end; i += 4) {                                 \
      const int32x4_t a = vsubq_n_s32(vldrbq_s32(first + i), p.zero_point[0]);                   \
      const int32x4_t b = vsubq_n_s32(vldrbq_s32(second + i), p.zero_point[1]);                  \
      vstrbq_s32(out + i, ld_narrowed_four(scaled_four(expression, p.factor), p.result));        \
    }                                                                                            \
  }
#else
#define VECTORS(i, expression)
#endif

LD_ROW(ld_scaled_sum) {
  OPERANDS;
  int32_t i = 0;
  VECTORS(i, vaddq_s32(scaled_four(vshlq_n_s32(a, 20), p.operand[0]),
                       scaled_four(vshlq_n_s32(b, 20), p.operand[1])))
  for (; i < row->count; i++) {
    const int32_t sum = scaled(CENTRED(0, i) * (1 << 20), p.operand[0]) +
                        scaled(CENTRED(1, i) * (1 << 20), p.operand[1]);
    LD_AT(int8_t, 0, i) = ld_narrowed(scaled(sum, p.factor), p.result);
  }
  return LD_OK;
}

LD_ROW(ld_scaled_product) {
  OPERANDS;
  int32_t i = 0;
  VECTORS(i, vmulq_s32(a, b))
  for (; i < row->count; i++) {
    LD_AT(int8_t, 0, i) = ld_narrowed(scaled(CENTRED(0, i) * CENTRED(1, i), p.factor), p.result);
  }
  return LD_OK;
}

LD_ROW(ld_scaled_dot) {
  OPERANDS;
  uint32_t sum = 0;
  int32_t i = 0;
#ifdef LD_HELIUM
  if (row->step[1] == 1 && row->step[2] == 1) {
    const int8_t *first = (int8_t *)row->start[1], *second = (int8_t *)row->start[2];
    int32_t total = 0;
    for (const int32_t end = row->count & ~7; i < end; i += 8) {
      total = vmladavaq_s16(total, vsubq_n_s16(vldrbq_s16(first + i), (int16_t)p.zero_point[0]),
                            vsubq_n_s16(vldrbq_s16(second + i), (int16_t)p.zero_point[1]));
    }
    sum = (uint32_t)total;
  }
#endif
  for (; i < row->count; i++) sum += (uint32_t)(CENTRED(0, i) * CENTRED(1, i));
  LD_AT(int8_t, 0, 0) = ld_narrowed(scaled((int32_t)sum, p.factor), p.result);
  return LD_OK;
}

#define EXTREME(name, beats)                                             \
  LD_ROW(name) {                                                         \
    LD_EACH(i) {                                                         \
      const int8_t a = LD_AT(int8_t, 1, i), b = LD_AT(int8_t, 2, i);     \
      LD_AT(int8_t, 0, i) = a beats b ? a : b;                           \
    }                                                                    \
    return LD_OK;                                                        \
  }

EXTREME(ld_maximum_i8, >)
EXTREME(ld_minimum_i8, <)

LD_ROW(ld_look_up) {
  const int8_t *table = row->options;
  int32_t i = 0;
#ifdef LD_HELIUM
  if (row->step[0] == 1 && row->step[1] == 1) {
    for (; i + 16 <= row->count; i += 16) {
      const uint8x16_t at = vaddq_n_u8(vld1q_u8((uint8_t *)row->start[1] + i), 128);
      vst1q_s8((int8_t *)row->start[0] + i, vldrbq_gather_offset_s8(table, at));
    }
  }
#endif
  for (; i < row->count; i++) LD_AT(int8_t, 0, i) = table[LD_AT(int8_t, 1, i) + 128];
  return LD_OK;
}

LD_ROW(ld_softmax_i8) {
  const uint32_t *exponentials = row->options;
  int32_t top = INT8_MIN;
  LD_EACH(i) top = LD_AT(int8_t, 1, i) > top ? LD_AT(int8_t, 1, i) : top;
  uint64_t sum = 0;
  LD_EACH(i) sum += exponentials[top - LD_AT(int8_t, 1, i)];
  const uint64_t inverse = ((uint64_t)1 << 63) / sum;
  LD_EACH(i) {
    const uint64_t share = exponentials[top - LD_AT(int8_t, 1, i)] * inverse;
    const int32_t steps = (int32_t)((share >> 54) + 1) >> 1;
    LD_AT(int8_t, 0, i) = (int8_t)((steps > 255 ? 255 : steps) - 128);
  }
  return LD_OK;
}
