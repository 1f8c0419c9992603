/* What a model's self-test is made of. */
#ifndef LD_CHECKS_H
#define LD_CHECKS_H

#include "tensor.h"

typedef struct {
  const uint8_t *data;
  uint32_t bytes, crc32;
} ld_checked_bytes;

ld_status ld_check_sums(const ld_checked_bytes *arrays, int32_t count);
ld_status ld_check_bytes(const void *found, const void *expected, int32_t bytes);
/* C libraries round functions differently, so the error may have 1/10,000 of the signal's energy. */
ld_status ld_check_floats(const float *found, const float *expected, int32_t bytes);

#endif
