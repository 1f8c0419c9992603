/* The board that this machine is: standard input and output. */
#include <stdio.h>

#include "board.h"

int board_read(void *data, size_t bytes) { return fread(data, 1, bytes, stdin) == bytes; }

void board_write(const void *data, size_t bytes) {
  fwrite(data, 1, bytes, stdout);
  fflush(stdout);
}

uint64_t board_instructions(void) { return 0; }
