/* loss.h - judge whether a head has lost no more than its policy may. */
#ifndef KVP_TOOLS_LOAD_LOSS_H
#define KVP_TOOLS_LOAD_LOSS_H

#include "tools/load/history.h"
#include "tools/load/kept.h"

struct kvp_flaw {
	const char *what; /* "key", "value" or "token" */
	uint32_t position;
	const char *how; /* the rest of the sentence */
};

/* Compares @kept with what @history wrote. Returns whether it has set @flaw. */
bool kvp_loss_find_flaw(const struct kvp_kept *kept, const struct kvp_history *history,
			bool may_evict, struct kvp_flaw *flaw);

#endif
