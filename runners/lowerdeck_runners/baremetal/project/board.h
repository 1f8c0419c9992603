/* What main.c needs from a board: a byte stream to and from the host, and a counter. */
#ifndef BOARD_H
#define BOARD_H

#include <stddef.h>
#include <stdint.h>

/* Fills the whole buffer, or returns 0 once the host has closed the stream. */
int board_read(void *data, size_t bytes);
void board_write(const void *data, size_t bytes);
/* The instructions executed so far, or 0 where nothing counts them. */
uint64_t board_instructions(void);

#endif
