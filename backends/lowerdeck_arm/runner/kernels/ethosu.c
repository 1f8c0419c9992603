#include "ethosu.h"

ld_status ld_ethosu_run(const ld_ethosu_job *job, void *scratch) {
  /* The driver fills in the third, the fast scratch, from what ethosu_init was given. */
  uint64_t bases[] = {(uintptr_t)job->weights, (uintptr_t)scratch, 0};
  const size_t sizes[] = {job->weight_bytes, job->scratch_bytes, 0};
  struct ethosu_driver *driver = ethosu_reserve_driver();
  const int failed =
      ethosu_invoke_v3(driver, job->commands, (int)job->command_bytes, bases, sizes, 3, NULL);
  ethosu_release_driver(driver);
  return failed ? LD_DELEGATE_FAILED : LD_OK;
}
