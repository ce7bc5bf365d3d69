$mark
 *
 * Compile $name.c as C11, without -ffast-math, and link with -lm. It allocates nothing and starts no thread.
 *
 *     static ${name}_model model;
 *     ${name}_reset(&model);
 *     int status = ${name}_run($example);
 */
#ifndef ${name}_INCLUDED
#define ${name}_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every tensor is a row-major array of SIZE elements. A bool is a byte that must be 0 or 1, and a 16-bit float is its
 * bits. A tensor of RANK 0 has one element and no SHAPE. */
$ports

/* What the functions return. */
enum {
    ${name}_OK = 0,
    ${name}_BAD_INDEX = 1,     /* an index or a label was out of range */
    ${name}_ZERO_DIVISOR = 2,  /* an integer was divided by zero */
    ${name}_BAD_VALUE = 3,     /* a value was refused, such as a probability above 1 or a negative learning rate */
    ${name}_NOT_READY = 4,     /* ${name}_reset has not been called on this model */
    ${name}_UNKNOWN_NAME = 5,  /* there is no such tensor or setting */
    ${name}_WRONG_BYTES = 6,   /* the values are NULL, or not as many bytes as the tensor */
    ${name}_WRONG_KIND = 7     /* a constant tensor was to be set, or a written one to be borrowed */
};

/* All that a call writes: about $bytes bytes, so make it static or take it from the heap. Its members are private.
 * Models are independent, so each thread may run its own, and assigning one to another copies its state. */
typedef struct ${name}_model {
    uint32_t ready;
$members
} ${name}_model;

/* Call this first. It gives the model the tensors and settings that were exported, and may be called again. */
void ${name}_reset(${name}_model *model);

/* One call of the function. An array that is written must not overlap any other. After an error the state and the
 * inputs are as they were, and the outputs mean nothing. */
int ${name}_run($parameters);

/* The tensors that the function holds. A written one lives in the model, and a constant one in read-only memory.
$listed_tensors */
#define ${name}_TENSOR_COUNT $tensor_count

typedef struct ${name}_tensor_info {
    const char *name, *dtype;
    size_t bytes;
    int written;
} ${name}_tensor_info;

/* Each of them in that order, and then one whose name is NULL. */
extern const ${name}_tensor_info ${name}_tensors[${name}_TENSOR_COUNT + 1];

/* Where a tensor's present values are, or NULL if there is none. Its size goes to `bytes`, unless that is NULL. */
const void *${name}_get_tensor(const ${name}_model *model, const char *name, size_t *bytes);

/* Copy values into a written tensor. */
int ${name}_set_tensor(${name}_model *model, const char *name, const void *values, size_t bytes);

/* Read a constant tensor from `values` until the next reset. Nothing is copied, so they must stay there, as an array of
 * the tensor's type. This is how one export uses the weights that another trains. */
int ${name}_borrow_tensor(${name}_model *model, const char *name, const void *values, size_t bytes);

/* Change one of the optimizer's settings for later calls. These are the names, with the values after a reset:
$listed_settings */
int ${name}_set_setting(${name}_model *model, const char *name, double value);

/* Start the random numbers that autodiff.manual_seed(seed) starts, if the function draws any. */
int ${name}_manual_seed(${name}_model *model, uint64_t seed);

#ifdef __cplusplus
}
#endif

#define ${name}_STAMP $stamp /* by which $name.c knows its own header */
#endif
