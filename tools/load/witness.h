/*
 * witness.h - remember what one head has evicted, to notice a token that comes back.
 *
 * A revived token has the right bytes, so nothing else would notice. Only the start
 * of the context is watched, which keeps a sequence's record small.
 */
#ifndef KVP_TOOLS_LOAD_WITNESS_H
#define KVP_TOOLS_LOAD_WITNESS_H

#include "tools/load/loss.h"

#define KVP_WITNESS_TOKENS 2048

/* Starts with nothing gone. A fork copies it. */
struct kvp_witness {
	uint32_t layer, head;
	uint8_t gone[KVP_WITNESS_TOKENS / 8];
};

/* Notes which of @nr_seen positions @kept lacks. Returns whether it has set @flaw. */
bool kvp_witness_find_revival(struct kvp_witness *witness, const struct kvp_kept *kept,
			      uint32_t nr_seen, struct kvp_flaw *flaw);

/* After a truncation, positions from @nr_tokens on will hold new tokens. */
void kvp_witness_truncate(struct kvp_witness *witness, uint32_t nr_tokens);

#endif
