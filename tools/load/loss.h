/* loss.h - judge whether a head has lost no more than its policy may. */
#ifndef KVP_TOOLS_LOAD_LOSS_H
#define KVP_TOOLS_LOAD_LOSS_H

#include "tools/load/history.h"
#include "tools/load/kept.h"
#include "tools/load/promise.h"

struct kvp_flaw {
	const char *what; /* "key", "value" or "token" */
	uint32_t position;
	const char *how; /* the rest of the sentence */
};

/* Compares @kept with what @history wrote. Returns whether it has set @flaw. */
bool kvp_loss_find_flaw(const struct kvp_kept *kept, const struct kvp_history *history,
			const struct kvp_promise *promise, struct kvp_flaw *flaw);

/* The part of that which needs no rows, for a head that has been given @nr_seen tokens. */
bool kvp_loss_find_wrong_listing(const struct kvp_kept *kept, uint32_t nr_seen,
				 const struct kvp_promise *promise, struct kvp_flaw *flaw);

/* The same for what a head's latest query has skipped. It must have been a single one. */
bool kvp_loss_find_wrong_skip(const struct kvp_kept *kept, const struct kvp_promise *promise,
			      struct kvp_flaw *flaw);

/* Whether @kept's value number @index is as near to @written as its bits demand. */
bool kvp_loss_is_faithful_value(const struct kvp_kept *kept, uint32_t index, const float *written);

/* Whether @got is @written, both [dim], or all of it is rounded to one 16-bit type. */
bool kvp_loss_is_rounding(const float *written, const float *got, uint32_t dim);

#endif
