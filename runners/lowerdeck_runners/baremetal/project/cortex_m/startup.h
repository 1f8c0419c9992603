/* What startup.c shares with the code that starts an NPU. */
#ifndef STARTUP_H
#define STARTUP_H

#include "stream.h"

_Noreturn void board_exit(int status);

/* npu.c replaces the defaults of these. The first returns 0 on success. */
int npu_start(void);
void npu_interrupt(void);

#endif
