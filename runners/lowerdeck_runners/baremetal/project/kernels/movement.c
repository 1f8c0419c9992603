#include "movement.h"

#include "bytes.h"

#ifdef LD_HELIUM
#include <arm_mve.h>

/* Copies a row of bytes eight at a time, as far as it can, and says how far that was. */
static inline int32_t copy_strided(const ld_row *row) {
  const int32_t to = row->step[0], from = row->step[1], end = row->count & ~7;
  if ((uint32_t)(to | from) >= 8192) return 0;
  const uint16x8_t lanes = vidupq_n_u16(0, 1);
  const uint16x8_t written = vmulq_n_u16(lanes, (uint16_t)to);
  const uint16x8_t read = vmulq_n_u16(lanes, (uint16_t)from);
  uint8_t *out = (uint8_t *)row->start[0];
  const uint8_t *x = (uint8_t *)row->start[1];
  for (int32_t left = end / 8; left; left--, out += 8 * to, x += 8 * from) {
    vstrbq_scatter_offset_u16(out, written, vldrbq_gather_offset_u16(x, read));
  }
  return end;
}
#else
#define copy_strided(row) 0
#endif

static inline void copy_run(char *to, const char *from, int32_t bytes) {
  const uintptr_t distance = (uintptr_t)to - (uintptr_t)from;
  if (distance >= (uintptr_t)bytes && -distance >= (uintptr_t)bytes) {
    ld_copy_bytes(to, from, bytes);
  } else {
    memmove(to, from, (size_t)bytes);
  }
}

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
      copy_run(row->start[0], row->start[1], row->count * size);                       \
    } else {                                                                           \
      for (int32_t i = size == 1 ? copy_strided(row) : 0; i < row->count; i++) {       \
        LD_AT(type, 0, i) = LD_AT(type, 1, i);                                         \
      }                                                                                \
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
