#include "walk.h"

#include <string.h>

ld_status ld_walk(ld_row_function *function, const ld_axis *axes, int rank, void *out,
                  const void *a, const void *b, const void *c, const void *options) {
  ld_row row = {axes[rank - 1].size, {0}, {out, (char *)a, (char *)b, (char *)c}, options};
  memcpy(row.step, axes[rank - 1].step, sizeof row.step);
  int32_t position[LD_MAX_AXES] = {0};
  for (;;) {
    LD_TRY(function(&row));
    for (int axis = rank - 2;; axis--) {
      if (axis < 0) return LD_OK;
      const int wraps = ++position[axis] == axes[axis].size;
      const ptrdiff_t distance = wraps ? 1 - axes[axis].size : 1;
      for (int k = 0; k < LD_OPERANDS && row.start[k]; k++) {
        row.start[k] += distance * axes[axis].step[k];
      }
      if (!wraps) break;
      position[axis] = 0;
    }
  }
}
