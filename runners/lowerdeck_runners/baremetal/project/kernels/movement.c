#include "movement.h"

#include <string.h>

static inline ld_status locate(const ld_indexed_axis *axis, int64_t index, ptrdiff_t *offset) {
  if (index < axis->lowest || index >= axis->size) return LD_BAD_INDEX;
  *offset = (ptrdiff_t)(index < 0 ? index + axis->size : index) * axis->step;
  return LD_OK;
}

#define INDEXED(name, statement)                                   \
  LD_ROW(name) {                                                   \
    LD_EACH(i) {                                                   \
      ptrdiff_t offset;                                            \
      LD_TRY(locate(row->options, LD_AT(int64_t, 2, i), &offset)); \
      char *out = LD_ADDRESS(0, i), *source = LD_ADDRESS(1, i);    \
      statement;                                                   \
    }                                                              \
    return LD_OK;                                                  \
  }

#define MOVERS(size, type)                                                             \
  LD_ROW(ld_copy_##size) {                                                             \
    if (row->step[0] == size && row->step[1] == size) {                                \
      memmove(row->start[0], row->start[1], (size_t)row->count * size);                \
    } else {                                                                           \
      LD_EACH(i) LD_AT(type, 0, i) = LD_AT(type, 1, i);                                \
    }                                                                                  \
    return LD_OK;                                                                      \
  }                                                                                    \
  LD_ROW(ld_where_##size) {                                                            \
    LD_EACH(i) {                                                                       \
      LD_AT(type, 0, i) = LD_AT(uint8_t, 1, i) ? LD_AT(type, 2, i) : LD_AT(type, 3, i); \
    }                                                                                  \
    return LD_OK;                                                                      \
  }                                                                                    \
  INDEXED(ld_gather_##size, *(type *)out = *(type *)(source + offset))                 \
  INDEXED(ld_scatter_##size, *(type *)(out + offset) = *(type *)source)

MOVERS(1, uint8_t)
MOVERS(2, uint16_t)
MOVERS(4, uint32_t)
MOVERS(8, uint64_t)

INDEXED(ld_scatter_add_f32, *(float *)(out + offset) += *(float *)source)
INDEXED(ld_scatter_add_i64, *(uint64_t *)(out + offset) += *(uint64_t *)source)

LD_ROW(ld_join_index) {
  LD_EACH(i) {
    ptrdiff_t offset;
    LD_TRY(locate(row->options, LD_AT(int64_t, 1, i), &offset));
    LD_AT(int64_t, 0, i) += offset;
  }
  return LD_OK;
}
