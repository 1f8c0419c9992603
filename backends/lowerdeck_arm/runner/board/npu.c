/* Starts Arm's own driver, on a board or an FVP. */
#include <ethosu_driver.h>
#include <stdint.h>
#include <stdio.h>

#include "chip.h"
#include "startup.h"

#define NPU_REGISTERS ((void *)0x58102000)
#define NVIC_ENABLE ((volatile uint32_t *)0xE000E100)

static struct ethosu_driver driver;

void npu_interrupt(void) { ethosu_irq_handler(&driver); }

int npu_start(void) {
  setvbuf(stdout, NULL, _IONBF, 0);
  NVIC_ENABLE[NPU_IRQ / 32] = 1u << NPU_IRQ % 32;
  const int failed =
      ethosu_init(&driver, NPU_REGISTERS, NULL, 0, /* secure */ 1, /* privileged */ 1);
  if (failed) fputs("the NPU did not start\n", stderr);
  return failed;
}

/* The driver says why it fails through stdio, which ends here. The real stdout carries tensors. */
int _write(int stream, const char *text, int bytes) {
  (void)stream;
  board_log(text, (size_t)bytes);
  return bytes;
}

/* Where a failed assertion of the driver's ends. The C library's own would spin for ever. */
void _exit(int status) { board_exit(status); }
