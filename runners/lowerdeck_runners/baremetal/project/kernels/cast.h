/* Conversion between any two element types. */
#ifndef LD_CAST_H
#define LD_CAST_H

#include "walk.h"

typedef struct {
  ld_type to, from;
} ld_cast_types;

/* out, source */
ld_row_function ld_cast;

#endif
