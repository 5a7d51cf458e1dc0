/* verify.h - compare what the pager gives with what the seed says it should. */
#ifndef KVP_TOOLS_LOAD_VERIFY_H
#define KVP_TOOLS_LOAD_VERIFY_H

#include "tools/load/promise.h"
#include "tools/load/reference.h"
#include "tools/load/witness.h"

enum kvp_check {
	KVP_CHECK_STEP, /* the output of a decode step */
	KVP_CHECK_PROBE, /* the output for a flat query */
	KVP_CHECK_READ, /* keys and values, bit for bit or within their bits */
	KVP_CHECK_TOKENS, /* the length and the token ids */
	KVP_CHECK_POLICY, /* its bound holds, and no evicted token is back */
	KVP_NR_CHECKS,
};

enum kvp_audit_depth {
	KVP_AUDIT_FULL, /* every head and token of each layer */
	KVP_AUDIT_SAMPLE, /* one head's probe and one piece read back, in each layer */
};

/* Starts zeroed. Verifiers on any threads may share it. */
struct kvp_verdicts {
	_Atomic uint64_t made[KVP_NR_CHECKS];
	_Atomic uint64_t failed[KVP_NR_CHECKS];
	_Atomic double
		worst_error; /* among attention outputs that passed, as a share of the limit */
	/* Optional. Hears of each mismatch. */
	void (*complain)(void *context, const char *message);
	void *context;
};

uint64_t kvp_verdicts_made(const struct kvp_verdicts *verdicts);
uint64_t kvp_verdicts_failed(const struct kvp_verdicts *verdicts);

/* Counts a comparison that failed, and complains of it. */
void kvp_verdicts_fail(struct kvp_verdicts *verdicts, enum kvp_check check, const char *message);
void kvp_verdicts_note_error(struct kvp_verdicts *verdicts, double error);

/* What the pager answered for the last token of a sequence, in one layer. */
struct kvp_answer {
	uint32_t layer;
	double skew; /* of the queries */
	const float *output; /* [nr_q_heads][value_dim] */
	const float *log_sum_exp; /* [nr_q_heads] */
};

/* A sequence under examination. */
struct kvp_subject {
	uint64_t id; /* for messages */
	struct kvp_seq *seq;
	const struct kvp_history *history;
	bool trimmed; /* it holds only what its windows see */
	struct kvp_promise promise;
	struct kvp_witness *witness; /* for kvp_verify_policy() */
};

/* One thread's scratch space. */
struct kvp_verifier {
	const struct kvp_geometry *geometry;
	struct kvp_verdicts *verdicts;
	struct kvp_reference reference;
	struct kvp_piece expected, got;
	struct kvp_kept kept;
	float *queries, *output, *log_sum_exp;
	uint64_t rng;
};

/* Returns -ENOMEM or 0. */
int kvp_verifier_init(struct kvp_verifier *verifier, const struct kvp_geometry *geometry,
		      struct kvp_verdicts *verdicts, uint64_t seed);
void kvp_verifier_destroy(struct kvp_verifier *verifier);

/*
 * All of these return the pager's errors; a mismatch is a verdict, not an error.
 *
 * Checks a decode step's answer for one random KV head. Under a lossy policy the
 * step must still be open, since its commit changes what is kept.
 */
int kvp_verify_step(struct kvp_verifier *verifier, const struct kvp_subject *subject,
		    const struct kvp_answer *answer);

/* The parts of an audit, for a sequence that is not empty and not in a step. */
int kvp_verify_layer(struct kvp_verifier *verifier, const struct kvp_subject *subject,
		     uint32_t layer, enum kvp_audit_depth depth);
int kvp_verify_tokens(struct kvp_verifier *verifier, const struct kvp_subject *subject);

/* kvp_verify_layer() without attention, for a sequence that is lossless or recalls. */
int kvp_verify_bytes(struct kvp_verifier *verifier, const struct kvp_subject *subject,
		     uint32_t layer, enum kvp_audit_depth depth);

/* For a sequence that its policy has just compressed. */
int kvp_verify_policy(struct kvp_verifier *verifier, const struct kvp_subject *subject);

#endif
