/* What stream.c needs from a board, and adds to board.h. */
#ifndef STREAM_H
#define STREAM_H

#include <stddef.h>
#include <stdint.h>

typedef enum { BOARD_INPUT, BOARD_OUTPUT, BOARD_ERRORS } board_stream;

/* Reads the input or writes another stream. Returns how many bytes it moved: 0 only at the end. */
size_t board_move(board_stream stream, uintptr_t data, size_t bytes);

/* Writes to the standard error of the debugger or the emulator. */
void board_log(const char *text, size_t bytes);

#endif
