/* Kernels that move elements of any type. The number in a name is an element's size in bytes. */
#ifndef LD_MOVEMENT_H
#define LD_MOVEMENT_H

#include "walk.h"

/* out, source */
ld_row_function ld_copy_1, ld_copy_2, ld_copy_4, ld_copy_8;
/* out, condition, if true, if false */
ld_row_function ld_where_1, ld_where_2, ld_where_4, ld_where_8;

/* The axis that an int64 index moves along. */
typedef struct {
  int32_t size;
  int32_t step;
  int32_t lowest; /* 0, or -size where negative indices count from the end */
} ld_indexed_axis;

/* out, source, index */
ld_row_function ld_gather_1, ld_gather_2, ld_gather_4, ld_gather_8;
ld_row_function ld_scatter_1, ld_scatter_2, ld_scatter_4, ld_scatter_8;
ld_row_function ld_scatter_add_f32, ld_scatter_add_i64;
/* out, index: adds index * step to an int64, to make one index of several. */
ld_row_function ld_join_index;

#endif
