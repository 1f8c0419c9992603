/* Starts Arm's own driver, on a board or an FVP. */
#include <ethosu_driver.h>
#include <stdint.h>

#define NPU_REGISTERS ((void *)0x58102000)
#define NVIC_ENABLE ((volatile uint32_t *)0xE000E100)
enum { NPU_IRQ = 56 };

static struct ethosu_driver driver;

void npu_interrupt(void) { ethosu_irq_handler(&driver); }

int npu_start(void) {
  NVIC_ENABLE[NPU_IRQ / 32] = 1u << NPU_IRQ % 32;
  return ethosu_init(&driver, NPU_REGISTERS, NULL, 0, /* secure */ 1, /* privileged */ 1);
}
