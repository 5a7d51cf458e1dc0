/* witness.c - remember what one head has evicted, to notice a token that comes back. */
#include "tools/load/witness.h"

bool kvp_witness_find_revival(struct kvp_witness *witness, const struct kvp_kept *kept,
			      uint32_t nr_seen, struct kvp_flaw *flaw)
{
	uint32_t next = 0;

	for (uint32_t at = 0; at < nr_seen && at < KVP_WITNESS_TOKENS; at++) {
		if (next == kept->nr_tokens || kept->tokens[next].position != at) {
			witness->gone[at / 8] |= 1 << at % 8;
			continue;
		}
		if (witness->gone[at / 8] >> at % 8 & 1) {
			*flaw = (struct kvp_flaw){ "token", at, "was evicted and has come back" };
			return true;
		}
		next++;
	}
	return false;
}

void kvp_witness_truncate(struct kvp_witness *witness, uint32_t nr_tokens)
{
	for (uint32_t at = nr_tokens; at < KVP_WITNESS_TOKENS; at++)
		witness->gone[at / 8] &= ~(1 << at % 8);
}
