/* The inner loops for the DSP extension, which multiplies pairs of 16-bit numbers. */
#include <arm_acle.h>
#include <string.h>

#include "windows_parts.h"

LD_INLINE int32_t word_at(const int8_t *at) {
  int32_t word;
  memcpy(&word, at, 4);
  return word;
}

/* Bytes 1 and 3, as __sxtb16 gives bytes 0 and 2. */
LD_INLINE int32_t odd_bytes(int32_t word) {
  __asm__("sxtb16 %0, %0, ror #8" : "+r"(word));
  return word;
}

LD_INLINE void add_four_dots(int32_t sums[4], int32_t values, const int32_t *w) {
  const int32_t even = __sxtb16(values), odd = odd_bytes(values);
#pragma GCC unroll 4
  for (int k = 0; k < 4; k++) {
    sums[k] = __smlad(odd_bytes(w[4 * k]), odd, __smlad(__sxtb16(w[4 * k]), even, sums[k]));
  }
  /* Loading further ahead would spill registers. */
  __asm__ volatile("" : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) : : "memory");
}

static void multiply(const ld_int8_layer *l, const products *p, int8_t *out, const int8_t *x) {
  const int32_t whole = p->depth & ~15, words = p->depth >> 2 & 3, bytes = p->depth & 3;
  for (int32_t left = p->count; left; left--, x += p->x_step, out += p->out_step) {
    uint32_t last = 0;
    for (int32_t k = 1; k <= bytes; k++) last = last << 8 | (uint8_t)x[p->depth - k];
    const int32_t *w = p->packed;
    for (int8_t *next = out; next < out + 4 * p->blocks; next += 4, w += 8) {
      int32_t sums[] = {w[0], w[1], w[2], w[3]};
      const int8_t *at = x;
      for (w += 4; at != x + whole; at += 16, w += 16) {
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) add_four_dots(sums, word_at(at + 4 * k), w + k);
      }
      for (int32_t k = 0; k < words; k++) add_four_dots(sums, word_at(at + 4 * k), w + k);
      if (bytes) add_four_dots(sums, (int32_t)last, w + words);
      if (words | bytes) w += 16;
#pragma GCC unroll 4
      for (int k = 0; k < 4; k++) next[k] = finished(l, (uint32_t)sums[k], w + k, 4);
    }
  }
}

LD_INLINE void depthwise_blocks(const ld_int8_layer *l, const patch *p, int32_t blocks, int8_t *out,
                                const int8_t *x, const int32_t *packed) {
  const int32_t words = depthwise_words(l);
  const int32_t offsets = (int32_t)((uint16_t)-l->input_zero_point * 0x10001u);
  for (int32_t half = 0; half < 2 * blocks; half++, x += 4, out += 4) {
    const int32_t *block = packed + half / 2 * words, *bias = block + half % 2 * 2;
    int32_t sums[] = {bias[0], bias[4], bias[1], bias[5]};
    for (int32_t i = 0; i < p->rows; i++) {
      const int32_t *w = block + 8 + half % 2 + 2 * (p->first_tap + i * l->columns.taps);
      const int8_t *at = x + i * p->down;
      for (const int32_t *end = w + 2 * p->columns; w != end; w += 2, at += p->across) {
        const int32_t values = word_at(at), w_even = __sxtb16(*w), w_odd = odd_bytes(*w);
        const int32_t even = __sxtab16(offsets, values), odd = __sxtab16(offsets, values >> 8);
        sums[0] = __smlabb(even, w_even, sums[0]), sums[1] = __smlabb(odd, w_odd, sums[1]);
        sums[2] = __smlatt(even, w_even, sums[2]), sums[3] = __smlatt(odd, w_odd, sums[3]);
      }
    }
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) {
      out[k] = finished(l, (uint32_t)sums[k], bias + words - 16 + lane_of(k), 8);
    }
  }
}
