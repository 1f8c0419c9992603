/* The inner loops in plain C. Small cores load and pick out unsigned bytes faster than signed ones,
 * so weights are read with 128 added, and 128 times the sum of the inputs is taken off again. */
#include "windows_parts.h"

/* Stops the compiler from working so far ahead that it runs out of registers. */
#define IN_ORDER(value) __asm__ volatile("" : "+r"(value) : : "memory")

LD_INLINE void add_four_dots(uint32_t sums[4], const int8_t *x, const int32_t *w, uint32_t signs) {
  const uint32_t a = (uint32_t)x[0], b = (uint32_t)x[1], c = (uint32_t)x[2], d = (uint32_t)x[3];
#pragma GCC unroll 4
  for (int k = 0; k < 4; k++) {
    const uint32_t four = (uint32_t)w[4 * k] ^ signs;
    sums[k] += a * (four & 255) + b * (four >> 8 & 255) + c * (four >> 16 & 255) + d * (four >> 24);
    IN_ORDER(sums[k]);
  }
}

static void multiply(const ld_int8_layer *l, const products *p, int8_t *out, const int8_t *x) {
  const int32_t whole = p->depth & ~15, words = p->depth >> 2 & 3, bytes = p->depth & 3;
  uint32_t signs = 0x80808080;
  IN_ORDER(signs); /* or it would be loaded again for each use */
  for (int32_t left = p->count; left; left--, x += p->x_step, out += p->out_step) {
    int8_t last[4] = {0};
    for (int32_t k = 0; k < bytes; k++) last[k] = x[p->depth - bytes + k];
    uint32_t excess = 0;
    for (int32_t k = 0; k < p->depth; k++) excess += (uint32_t)x[k];
    excess *= 128;
    const int32_t *w = p->packed;
    for (int8_t *next = out; next < out + 4 * p->blocks; next += 4, w += 8) {
      uint32_t sums[] = {(uint32_t)w[0], (uint32_t)w[1], (uint32_t)w[2], (uint32_t)w[3]};
      const int8_t *at = x;
      for (w += 4; at != x + whole; at += 16, w += 16) {
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) add_four_dots(sums, at + 4 * k, w + k, signs);
      }
      for (int32_t k = 0; k < words; k++) add_four_dots(sums, at + 4 * k, w + k, signs);
      if (bytes) add_four_dots(sums, last, w + words, signs);
      if (words | bytes) w += 16;
#pragma GCC unroll 4
      for (int k = 0; k < 4; k++) next[k] = finished(l, sums[k] - excess, w + k, 4);
    }
  }
}

LD_INLINE void depthwise_blocks(const ld_int8_layer *l, const patch *p, int32_t blocks, int8_t *out,
                                const int8_t *x, const int32_t *packed) {
  const int32_t words = depthwise_words(l), zero_point = l->input_zero_point + 128;
  int32_t sign = 128;
  IN_ORDER(sign);
  for (int32_t half = 0; half < 2 * blocks; half++, x += 4, out += 4) {
    const int32_t *block = packed + half / 2 * words, *bias = block + half % 2 * 2;
    uint32_t sums[] = {(uint32_t)bias[0], (uint32_t)bias[4], (uint32_t)bias[1], (uint32_t)bias[5]};
    for (int32_t i = 0; i < p->rows; i++) {
      const int32_t *w = block + 8 + half % 2 + 2 * (p->first_tap + i * l->columns.taps);
      const int8_t *at = x + i * p->down;
      for (const int32_t *end = w + 2 * p->columns; w != end; w += 2, at += p->across) {
        const uint32_t four = (uint32_t)*w;
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) {
          const int32_t value = ((uint8_t)at[k] ^ sign) - zero_point;
          sums[k] += (uint32_t)(value * ((int32_t)(four << (24 - 8 * k)) >> 24));
          IN_ORDER(sums[k]);
        }
      }
    }
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) out[k] = finished(l, sums[k], bias + words - 16 + lane_of(k), 8);
  }
}
