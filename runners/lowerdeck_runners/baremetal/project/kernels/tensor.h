/* The types that a model's callers, and kernels of your own, see. */
#ifndef LD_TENSOR_H
#define LD_TENSOR_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
  LD_OK,
  LD_BAD_INDEX,
  LD_DIVISION_BY_ZERO,
  LD_DELEGATE_FAILED,
  LD_KERNEL_FAILED,
  LD_NO_SUCH_METHOD
} ld_status;

typedef enum {
  LD_BOOL,
  LD_UINT8,
  LD_INT8,
  LD_UINT16,
  LD_INT16,
  LD_INT32,
  LD_INT64,
  LD_FLOAT16,
  LD_BFLOAT16,
  LD_FLOAT32,
  LD_FLOAT64
} ld_type;

typedef struct {
  void *data;
  size_t bytes;
  ld_type type;
  int rank;
  const int32_t *shape;
  const int32_t *strides; /* in elements */
} ld_tensor;

typedef enum { LD_NONE, LD_TENSOR, LD_INTEGER, LD_REAL, LD_TEXT, LD_LIST } ld_kind;

/* One argument of an op. A bool, like a dtype's code, is an integer. */
typedef struct ld_value {
  ld_kind kind;
  union {
    ld_tensor tensor;
    int64_t integer;
    double real;
    const char *text;
    struct {
      const struct ld_value *items;
      int count;
    } list;
  };
} ld_value;

/* A kernel of your own gets the op's arguments in the order of its schema, outputs included. */
typedef ld_status ld_custom_kernel(const ld_value *arguments, int count);

#define LD_TRY(call)                      \
  do {                                    \
    const ld_status status_ = (call);     \
    if (status_ != LD_OK) return status_; \
  } while (0)

#endif
