/* rows.h - a caller's tensors, dense or awkwardly strided, with POISON between their rows. */
#ifndef KVP_TESTS_BACKEND_ROWS_H
#define KVP_TESTS_BACKEND_ROWS_H

#include "tests/backend/tokens.h"

struct tensor {
	struct buffer buffer;
	struct kvp_rows host; /* the test's view */
	struct kvp_rows rows; /* the backend's */
	uint32_t nr_tokens;
	uint32_t nr_heads;
	uint32_t dim;
};

/* Of @shape, give the three sizes and the format and on_device of its rows. */
struct tensor tensor_make(struct tensor shape, uint64_t *state);

/* Converts @values, which are dense, and sends them. */
void tensor_fill(const struct tensor *tensor, const float *values);
void tensor_poison(const struct tensor *tensor);
void tensor_read(const struct tensor *tensor, uint32_t token, uint32_t head, float *row);

/* Fails the test if anything but its rows was written. */
void tensor_fetch(const struct tensor *tensor);

bool is_poison(const void *bytes, size_t len_bytes);

#endif
