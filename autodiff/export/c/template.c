$mark See $name.h. */
#include "$name.h"

#if ${name}_STAMP != $stamp
#error "$name.h and $name.c come from different exports."
#endif

$kernels
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Woverlength-strings"  // a tensor's name may have any length
#endif
// Large arrays are strings that fill their rows, with no null at the end.
#if defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 15)
#pragma GCC diagnostic ignored "-Wunterminated-string-initialization"
#endif

$constants
const ${name}_tensor_info ${name}_tensors[${name}_TENSOR_COUNT + 1] = {
$tensors
};

// What each tensor starts as, with NULL for zeros, and where it is in the model if it is written.
static const struct { const void *start; size_t offset; } homes[${name}_TENSOR_COUNT + 1] = {
$homes
};

static const struct { const char *name; double start; } settings[] = {
$settings
};

#define READY $stamp

static int tensor_named(const char *name) {
    for (int n = 0; name && ${name}_tensors[n].name; n++)
        if (!strcmp(${name}_tensors[n].name, name)) return n;
    return -1;
}

static int status_of_change(const ${name}_model *model, int n, const void *values, size_t bytes, int written) {
    if (model->ready != READY) return ${name}_NOT_READY;
    if (n < 0) return ${name}_UNKNOWN_NAME;
    if (${name}_tensors[n].written != written) return ${name}_WRONG_KIND;
    return values && bytes == ${name}_tensors[n].bytes ? ${name}_OK : ${name}_WRONG_BYTES;
}

static int status_of_fault(int32_t fault) {
    switch (fault) {
$faults
    default: return ${name}_BAD_INDEX;
    }
}

void ${name}_reset(${name}_model *model) {
    for (int n = 0; ${name}_tensors[n].name; n++) {
        model->weights[n] = homes[n].start;
        if (!${name}_tensors[n].written) continue;
        if (homes[n].start) memcpy((char *)model + homes[n].offset, homes[n].start, ${name}_tensors[n].bytes);
        else memset((char *)model + homes[n].offset, 0, ${name}_tensors[n].bytes);
    }
    for (int n = 0; settings[n].name; n++) model->settings[n] = settings[n].start;
    model->ready = READY;
}

const void *${name}_get_tensor(const ${name}_model *model, const char *name, size_t *bytes) {
    const int n = model->ready == READY ? tensor_named(name) : -1;
    if (bytes) *bytes = n < 0 ? 0 : ${name}_tensors[n].bytes;
    if (n < 0) return NULL;
    return ${name}_tensors[n].written ? (const char *)model + homes[n].offset : model->weights[n];
}

int ${name}_set_tensor(${name}_model *model, const char *name, const void *values, size_t bytes) {
    const int n = tensor_named(name), status = status_of_change(model, n, values, bytes, 1);
    if (status == ${name}_OK) memmove((char *)model + homes[n].offset, values, bytes);
    return status;
}

int ${name}_borrow_tensor(${name}_model *model, const char *name, const void *values, size_t bytes) {
    const int n = tensor_named(name), status = status_of_change(model, n, values, bytes, 0);
    if (status == ${name}_OK) model->weights[n] = values;
    return status;
}

int ${name}_set_setting(${name}_model *model, const char *name, double value) {
    if (model->ready != READY) return ${name}_NOT_READY;
    for (int n = 0; name && settings[n].name; n++) {
        if (strcmp(settings[n].name, name)) continue;
        if (!isfinite(value) || (value < 0 && settings[n].start >= 0)) return ${name}_BAD_VALUE;
        model->settings[n] = value;
        return ${name}_OK;
    }
    return ${name}_UNKNOWN_NAME;
}

int ${name}_manual_seed(${name}_model *model, uint64_t seed) {
    if (model->ready != READY) return ${name}_NOT_READY;
$seeding
    return ${name}_OK;
}

int ${name}_run($parameters) {
    int32_t fault = 0;
    if (model->ready != READY) return ${name}_NOT_READY;
$statements
    return ${name}_OK;
}
