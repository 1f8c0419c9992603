/* QEMU has no NPU. This driver hands each job to the host, which simulates it. */
#include "board.h"
#include "ethosu.h"

enum { NPU_JOB = 1 };

struct ethosu_driver *ethosu_reserve_driver(void) { return NULL; }

void ethosu_release_driver(struct ethosu_driver *driver) { (void)driver; }

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int command_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user) {
  (void)driver, (void)count, (void)user;
  void *weights = (void *)(uintptr_t)bases[0], *scratch = (void *)(uintptr_t)bases[1];
  /* The real NPU takes nothing else. */
  if (((uintptr_t)commands | (uintptr_t)weights | (uintptr_t)scratch) % 16) return -1;
  const uint32_t header[] = {NPU_JOB, (uint32_t)command_bytes, sizes[0], sizes[1]};
  board_write(header, sizeof header);
  board_write(commands, (size_t)command_bytes);
  board_write(weights, sizes[0]);
  board_write(scratch, sizes[1]);
  return board_read(scratch, sizes[1]) ? 0 : -1;
}
