/* Runs a Vela command stream through the interface of Arm's Ethos-U core driver. */
#ifndef LD_ETHOSU_H
#define LD_ETHOSU_H

#include "tensor.h"

typedef struct {
  const void *commands, *weights;
  size_t command_bytes, weight_bytes, scratch_bytes;
} ld_ethosu_job;

/* The inputs are already in the scratch buffer, and the outputs are there afterwards. */
ld_status ld_ethosu_run(const ld_ethosu_job *job, void *scratch);

/* The part of the driver that is called. Your firmware links it, and calls ethosu_init first. */
struct ethosu_driver;
struct ethosu_driver *ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver *driver);
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int command_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user);

#endif
