/* What windows.c hands to the inner loops, of which each kind of processor has its own. */
#ifndef LD_WINDOWS_PARTS_H
#define LD_WINDOWS_PARTS_H

#include "windows.h"

/* Dot products of `count` windows, each `depth` long, with `blocks` times four packed outputs. */
typedef struct {
  const int32_t *packed;
  int32_t depth, blocks, count, x_step, out_step;
} products;

/* The taps of one window that lie inside the input. Steps are in bytes. */
typedef struct {
  int32_t rows, columns, first_tap;
  int32_t down, across;
} patch;

LD_INLINE int32_t block_words(int32_t depth) { return 12 + (depth + 15) / 16 * 16; }

LD_INLINE int32_t depthwise_words(const ld_int8_layer *l) {
  return 24 + 2 * l->rows.taps * l->columns.taps;
}

/* Sums are unsigned where a folded bias may wrap before the products bring it back. */
LD_INLINE int8_t finished(const ld_int8_layer *l, uint32_t sum, const int32_t *multiplier,
                          int32_t to_shift) {
  if ((int32_t)sum <= 0 && l->is_rectified) return (int8_t)l->result.low;
  return ld_narrowed(ld_scaled((int32_t)sum, multiplier[0], multiplier[to_shift]), l->result);
}

/* Where a depthwise block keeps the numbers of one of its channels. */
LD_INLINE int32_t lane_of(int32_t channel) { return (channel & 1) * 4 + (channel & 7) / 2; }

#endif
