/* The loop that all kernels share. A kernel works on one row, and ld_walk visits every row.
 * Steps are in bytes and may be zero or negative, which gives broadcasting and every view. */
#ifndef LD_WALK_H
#define LD_WALK_H

#include "tensor.h"

#define LD_OPERANDS 4 /* the output comes first */
#define LD_MAX_AXES 16

typedef struct {
  int32_t size;
  int32_t step[LD_OPERANDS];
} ld_axis;

typedef struct {
  int32_t count;
  int32_t step[LD_OPERANDS];
  char *start[LD_OPERANDS];
  const void *options;
} ld_row;

typedef ld_status ld_row_function(const ld_row *row);

/* The last axis is the row. Operands that `function` does not take are NULL. */
ld_status ld_walk(ld_row_function *function, const ld_axis *axes, int rank, void *out,
                  const void *a, const void *b, const void *c, const void *options);

/* For the bodies of row functions. */
#define LD_ROW(name) ld_status name(const ld_row *restrict row)
#define LD_EACH(i) for (int32_t i = 0; i < row->count; i++)
#define LD_ADDRESS(operand, i) (row->start[operand] + (ptrdiff_t)(i) * row->step[operand])
#define LD_AT(type, operand, i) (*(type *)LD_ADDRESS(operand, i))

#if defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & 2) && !defined(LD_NO_HELIUM)
#define LD_HELIUM 1
#elif defined(__ARM_FEATURE_SIMD32) && !defined(LD_NO_DSP)
#define LD_DSP 1
#endif
/* These cores may have no instruction for the high half of a product. */
#if defined(__XTENSA__) || (defined(__ARM_ARCH_ISA_THUMB) && __ARM_ARCH_ISA_THUMB == 1)
#define LD_NARROW_MULTIPLIER 1
#endif

#endif
