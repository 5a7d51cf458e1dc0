/* needle_checks.h - verify a seeker's sequence, in time and memory that suit a million tokens. */
#ifndef KVP_TOOLS_LOAD_NEEDLE_CHECKS_H
#define KVP_TOOLS_LOAD_NEEDLE_CHECKS_H

#include "tools/load/grading.h"
#include "tools/load/seeker.h"
#include "tools/load/verify.h"

struct kvp_needle_checker {
	const struct kvp_seeker *seeker;
	struct kvp_verdicts *verdicts;
	struct kvp_reference reference;
	struct kvp_kept kept;
	float *queries; /* [nr_q_heads][key_dim] */
	struct kvp_piece got;
};

/* Destroy it even after -ENOMEM. */
int kvp_needle_checker_init(struct kvp_needle_checker *checker, const struct kvp_seeker *seeker,
			    struct kvp_verdicts *verdicts);
void kvp_needle_checker_destroy(struct kvp_needle_checker *checker);

/*
 * These return the pager's errors; a mismatch is a verdict.
 *
 * The open step's answers for one KV head. Unless it @reads_rows it only lists the head, which
 * disturbs no page, and then knows no more of quantized tokens than a bound on their values.
 */
int kvp_needle_check_step(struct kvp_needle_checker *checker, uint32_t layer, uint32_t kv_head,
			  bool reads_rows);

/* The piece that ends with @position, bit for bit. For a policy that is lossless or recalls. */
int kvp_needle_check_bytes(struct kvp_needle_checker *checker, uint32_t layer, uint32_t position);

/* The sequence's length, and its budget or ratio. */
int kvp_needle_check_bounds(struct kvp_needle_checker *checker);

/* A graded sample: it must be finite, and exact if the policy is. */
void kvp_needle_check_sample(struct kvp_needle_checker *checker, const struct kvp_sample *sample);

#endif
