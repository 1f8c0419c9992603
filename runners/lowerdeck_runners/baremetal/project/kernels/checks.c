#include "checks.h"

#include <string.h>

ld_status ld_check_sums(const ld_checked_bytes *arrays, int32_t count) {
  for (; count; count--, arrays++) {
    uint32_t crc = UINT32_MAX;
    for (uint32_t i = 0; i < arrays->bytes; i++) {
      crc ^= arrays->data[i];
      for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320u : 0);
    }
    if (~crc != arrays->crc32) return LD_DAMAGED_WEIGHTS;
  }
  return LD_OK;
}

ld_status ld_check_bytes(const void *found, const void *expected, int32_t bytes) {
  return memcmp(found, expected, (size_t)bytes) ? LD_WRONG_RESULT : LD_OK;
}

ld_status ld_check_floats(const float *found, const float *expected, int32_t bytes) {
  float error = 0, signal = 0;
  for (int32_t i = 0; i < bytes / 4; i++) {
    const float a = found[i], b = expected[i];
    if (b - b == 0) {
      error += (a - b) * (a - b), signal += b * b;
    } else if (a != b && (a == a || b == b)) { /* An infinity or a NaN has to be the same. */
      return LD_WRONG_RESULT;
    }
  }
  return error * 1e4f <= signal ? LD_OK : LD_WRONG_RESULT;
}
