/* rows.h - stand-ins on the device for a caller's arrays in host memory. */
#ifndef KVP_PAGER_CUDA_ROWS_H
#define KVP_PAGER_CUDA_ROWS_H

#include "pager/cuda/op.h"

struct kvp_shape {
	uint32_t nr_tokens;
	uint32_t nr_heads;
	uint32_t dim;
};

/* What a stand-in takes of an op's operands. 0 if @rows need none. */
size_t kvp_rows_operand_bytes(const struct kvp_rows *rows, struct kvp_shape shape);

/* Points @rows at a dense stand-in, if they need one. The second also sends their contents. */
void kvp_rows_stand_in(struct kvp_op *op, struct kvp_rows *rows, struct kvp_shape shape);
cudaError_t kvp_rows_send(struct kvp_op *op, struct kvp_rows *rows, struct kvp_shape shape);

/* Reads an op's operands back through the outbox. It is fastest by rising address. */
struct kvp_download {
	struct kvp_op *op;
	const char *first; /* what the outbox holds */
	const char *end;
};

/* Pauses the op. kvp_download_end() must follow, even after a failure. */
cudaError_t kvp_download_begin(struct kvp_download *download, struct kvp_op *op);
void kvp_download_end(struct kvp_download *download);

/* These wait for the device. The first does nothing unless @from stands in for @to. */
cudaError_t kvp_download_rows(struct kvp_download *download, const struct kvp_rows *to,
			      const struct kvp_rows *from, struct kvp_shape shape);
cudaError_t kvp_download_add(struct kvp_download *download, float *to, const float *from,
			     size_t count);

#endif
