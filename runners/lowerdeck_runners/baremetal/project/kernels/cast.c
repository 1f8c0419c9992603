#include "cast.h"

#include <math.h>

typedef union {
  float real;
  uint32_t bits;
} float_bits;

static float from_half(uint16_t half) {
  const uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
  const float_bits normal = {.bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13};
  const float magnitude = exponent ? normal.real : (float)fraction * 0x1p-24f;
  return half >> 15 ? -magnitude : magnitude;
}

/* Drops the low bits, with ties going to even. */
static uint32_t rounded_shift(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static uint16_t to_half(float x) {
  const float_bits magnitude = {fabsf(x)};
  const uint32_t bits = isnan(x)                     ? 0x7e00
                        : magnitude.real >= 65520.0f ? 0x7c00
                        : magnitude.real < 0x1p-14f
                            ? (uint32_t)rintf(magnitude.real * 0x1p24f)
                            : rounded_shift(magnitude.bits - (112u << 23), 13);
  return (uint16_t)(signbit(x) ? bits | 0x8000 : bits);
}

static int64_t read_integer(const void *from, ld_type type) {
  switch (type) {
    case LD_INT8: return *(const int8_t *)from;
    case LD_UINT16: return *(const uint16_t *)from;
    case LD_INT16: return *(const int16_t *)from;
    case LD_INT32: return *(const int32_t *)from;
    case LD_INT64: return *(const int64_t *)from;
    default: return *(const uint8_t *)from;
  }
}

static double read_real(const void *from, ld_type type) {
  switch (type) {
    case LD_FLOAT16: return from_half(*(const uint16_t *)from);
    case LD_BFLOAT16: return (float_bits){.bits = (uint32_t)(*(const uint16_t *)from) << 16}.real;
    case LD_FLOAT32: return *(const float *)from;
    case LD_FLOAT64: return *(const double *)from;
    default: return (double)read_integer(from, type);
  }
}

static void write_integer(void *to, ld_type type, int64_t x) {
  switch (type) {
    case LD_BOOL: *(uint8_t *)to = x != 0; break;
    case LD_UINT16:
    case LD_INT16: *(uint16_t *)to = (uint16_t)x; break;
    case LD_INT32: *(uint32_t *)to = (uint32_t)x; break;
    case LD_INT64: *(int64_t *)to = x; break;
    default: *(uint8_t *)to = (uint8_t)x;
  }
}

static void write_real(void *to, ld_type type, double x) {
  const float_bits single = {(float)x};
  switch (type) {
    case LD_BOOL: *(uint8_t *)to = x != 0; break;
    case LD_FLOAT16: *(uint16_t *)to = to_half(single.real); break;
    case LD_BFLOAT16:
      *(uint16_t *)to = (uint16_t)(isnan(x) ? 0x7fc0 : rounded_shift(single.bits, 16));
      break;
    case LD_FLOAT32: *(float *)to = single.real; break;
    case LD_FLOAT64: *(double *)to = x; break;
    /* C leaves a value that no integer holds undefined. */
    default: write_integer(to, type, fabs(x) < 0x1p63 ? (int64_t)x : INT64_MIN);
  }
}

LD_ROW(ld_cast) {
  const ld_cast_types types = *(const ld_cast_types *)row->options;
  if (types.from <= LD_INT64 && types.to <= LD_INT64) {
    LD_EACH(i) write_integer(LD_ADDRESS(0, i), types.to, read_integer(LD_ADDRESS(1, i), types.from));
  } else {
    LD_EACH(i) write_real(LD_ADDRESS(0, i), types.to, read_real(LD_ADDRESS(1, i), types.from));
  }
  return LD_OK;
}
