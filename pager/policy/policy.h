/* policy.h - the state of a lossy sequence. It belongs to the holder of the turn. */
#ifndef KVP_PAGER_POLICY_POLICY_H
#define KVP_PAGER_POLICY_POLICY_H

#include "pager/policy/spec.h"

/* Lengths and positions that a fork inherits. */
struct kvp_history {
	uint64_t family; /* the same in all that may share pages */
	/* A span is what policies take for a prompt: a step, or all that were announced as one. */
	uint32_t span_start;
	uint32_t span_end;
	uint32_t expected_end; /* of an announced prompt, or 0 */
	uint32_t step_start; /* of the latest committed step, */
	uint32_t span_tokens; /* and its span so far */
	uint32_t compressed_at;
	uint32_t squeezed_at; /* for want of RAM */
	uint32_t evicted_at; /* a shorter sequence would have held tokens that are gone */
	uint32_t lowest_evicted; /* KVP_NO_TOKEN if none is */
	uint32_t budget_cut; /* tokens by which the estimate for a ratio proved too high */
	uint32_t local_window; /* fastgen's or pyramidinfer's, from the prompt */
	uint32_t classified_at; /* by zipcache */
	/* By pyramidinfer: where its cuts end, and its latest prompt's unprotected tokens. */
	uint32_t judged_end;
	uint32_t prompt_first;
	uint32_t prompt_end;
	uint32_t uncut_layer; /* the first that has yet to cut that prompt */
	uint32_t earlier_window; /* the local window before it */
	bool has_lost; /* or may have: all that it computes from now on is inexact too */
	bool has_planned; /* auto */
	bool deferred; /* the caller may yet truncate the latest step */
	bool on_device; /* its latest values came from there */
};

struct kvp_pruning;
struct kvp_workspace;

/* One compression of one sequence. It runs in rounds, until the target is met. */
struct kvp_pass {
	struct kvp_seq *seq;
	const struct kvp_spec *spec;
	struct kvp_history *history;
	struct kvp_workspace *workspace;
	struct kvp_list link; /* among those that run together */
	uint64_t target_bytes; /* for the footprint; 0: none */
	uint64_t ratio_bytes; /* kvp_ratio_bytes() at the start; pressure may set another target */
	uint32_t round;
	uint32_t budget; /* mean tokens for each head */
	uint64_t nr_evicted;
	bool may_evict;
	bool sharers_follow; /* as in struct kvp_recoder */
	bool active; /* in this round */
	bool lags; /* what needs the device's answer is left to a later step */
	uint32_t spare_share; /* as in struct kvp_repack */
	bool changed; /* pages came or went */
	bool postponed; /* the round cannot start before mail has come */
	uint8_t first_round; /* above 0 if it goes on with one that lagged */
	int err;

	/* For "auto". */
	float price; /* the loss that a byte is worth; 0 without a plan */
	float owed_bytes; /* what rounding to pages has added */
};

/* Under the lock, while pressure is being weighed. */
struct kvp_standing {
	uint64_t footprint_bytes;
	uint64_t floor_bytes;
	uint64_t dense_bytes;
	/* Of shared pages that stay as they are. The sizes above leave them out. */
	uint64_t frozen_bytes;
};

struct kvp_policy {
	struct kvp_spec spec;
	struct kvp_history history;
	struct kvp_pass pass;
	struct kvp_standing standing;
	const struct kvp_policy *next_absent; /* also while pressure is being weighed */
	struct kvp_pruning *pruning; /* NULL unless the open step has selected */
	uint64_t len_bytes;
	struct kvp_ledger ledgers[]; /* one for each stream; their heads' state follows */
};

static inline uint32_t kvp_step_end(const struct kvp_seq *seq)
{
	return seq->nr_tokens + seq->step_tokens;
}

/* Whether the open or latest step is one that an engine expects not to wait for its device. */
static inline bool kvp_policy_is_hurried(const struct kvp_seq *seq)
{
	const struct kvp_history *history = &seq->policy->history;

	return history->on_device &&
	       history->span_end - history->span_start < seq->model->page_tokens;
}

/* Other scorers promise a published method's result, which needs every step's scores. */
static inline bool kvp_policy_learns_by_mail(const struct kvp_seq *seq)
{
	const struct kvp_spec *spec = &seq->policy->spec;

	return kvp_policy_is_hurried(seq) && (!spec->scorer || spec->preset->is_auto);
}

/* These need the lock. Enrolling, before admission, has the plan allow for the formats. */
int kvp_policy_enrol(struct kvp_model *model, const struct kvp_spec *spec);
void kvp_policy_withdraw(struct kvp_model *model, const struct kvp_spec *spec);
uint64_t kvp_policy_bytes(const struct kvp_model *model, const struct kvp_spec *spec);

/* To an empty sequence. Detaching also withdraws. */
int kvp_policy_attach(struct kvp_seq *seq, const struct kvp_spec *spec);
void kvp_policy_detach(struct kvp_seq *seq);

/* A step has begun, or is about to be committed. */
void kvp_policy_begin(struct kvp_seq *seq);
void kvp_policy_commit(struct kvp_seq *seq);

int kvp_policy_check_truncation(const struct kvp_seq *seq, uint32_t nr_tokens);

/* The tables have been truncated. */
void kvp_policy_truncate(struct kvp_seq *seq, uint32_t nr_tokens);

float kvp_policy_score(const struct kvp_table *table, uint32_t slot);

#endif
