/* attention_task.h - one tile of a unit's rows against one lane of a piece. */
#ifndef KVP_KERNELS_ATTENTION_TASK_H
#define KVP_KERNELS_ATTENTION_TASK_H

#include "kernels/attention_state.h"

/* Rows that read a page while it is in the first-level cache. */
#define KVP_TASK_ROWS (8 * KVP_BLOCK_ROWS)

struct kvp_task {
	_Alignas(64) float queries[KVP_TASK_ROWS * KVP_BLOCK_PITCH];
	/* Only a page with shifts needs more than one block's rows. */
	float weights[KVP_TASK_ROWS * KVP_BLOCK_PITCH];

	/* Made from the last block of scales, which the next page is likely to share. */
	struct kvp_channels channels;
	struct kvp_coded_query coded_queries[KVP_TASK_ROWS];
	const struct kvp_scales *scales; /* NULL: none yet */
	bool has_coded_queries;

	const struct kvp_attn *attn;
	const struct kvp_kernel *kernel;
	const struct kvp_attn_unit *unit;
	size_t first_row;
	uint32_t nr_rows;
	uint32_t first_visible[KVP_TASK_ROWS];
	uint32_t end_visible[KVP_TASK_ROWS];
	/* Every row sees these positions. */
	uint32_t common_first;
	uint32_t common_end;
	/* Each the first row's, in the unit's scratch. The last two are NULL if it has none. */
	float *state;
	float *records;
	float *kept;

	/* Both are mostly the same from one page to the next. */
	struct kvp_sides sides;
	struct kvp_block block;
};

/* Takes as many rows from @first_row on as a task can have. */
void kvp_task_init(struct kvp_task *task, const struct kvp_attn *attn,
		   const struct kvp_kernel *kernel, const struct kvp_attn_unit *unit, uint32_t lane,
		   size_t first_row);

/* Folds in page @page of the table. @ahead is as in struct kvp_block. */
void kvp_task_attend(struct kvp_task *task, const struct kvp_attn_piece *piece, uint32_t page,
		     const struct kvp_ahead *ahead);

#endif
