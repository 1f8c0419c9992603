/* All that Arm's driver takes from CMSIS. With CMSIS_PATH set, the real header is found first. */
#ifndef CMSIS_COMPILER_H
#define CMSIS_COMPILER_H

#define __WFE() __asm__ volatile("wfe" ::: "memory")
#define __SEV() __asm__ volatile("sev" ::: "memory")

#endif
