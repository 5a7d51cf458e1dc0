/* sequence.h - one conversation of the load. Only the worker that took it may touch it. */
#ifndef KVP_TOOLS_LOAD_SEQUENCE_H
#define KVP_TOOLS_LOAD_SEQUENCE_H

#include "base/list.h"
#include "base/random.h"
#include "pager/kvpager.h"
#include "tools/load/witness.h"

/* VACANT -> PREFILL -> DECODE -> VACANT, or between turns DECODE -> THINK -> PREFILL. */
enum kvp_stage {
	KVP_STAGE_VACANT,
	KVP_STAGE_PREFILL,
	KVP_STAGE_DECODE,
	KVP_STAGE_THINK,
};

/* A request from before the decode phase, whose wait is not measured. */
#define KVP_UNTIMED UINT64_MAX

/* Times are on the gate's clock. */
struct kvp_load_seq {
	struct kvp_list node; /* the scheduler's */
	enum kvp_stage stage;
	uint64_t due_ns; /* when it wants a worker */

	struct kvp_seq *seq;
	uint64_t id; /* in order of arrival */
	uint64_t rng;
	uint64_t asked_ns; /* when this turn's prompt arrived; KVP_UNTIMED once answered */
	uint64_t nr_decoded;
	uint32_t turns_left;
	uint32_t prompt_left;
	uint32_t output_left;
	uint32_t nr_drafted; /* for a speculative step that comes before its next one */
	uint32_t floor; /* a truncation keeps at least this many tokens */
	struct kvp_history history;
	struct kvp_witness witness;
};

/* Keeps the first @nr_tokens, as the pager just has, and starts a branch for the later ones. */
static inline void kvp_load_seq_branch(struct kvp_load_seq *seq, uint32_t nr_tokens)
{
	kvp_history_branch(&seq->history, nr_tokens, (uint32_t)kvp_random(&seq->rng));
	kvp_witness_truncate(&seq->witness, nr_tokens);
}

#endif
