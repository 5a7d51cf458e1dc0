/* cases.h - what the tests of prefixes share. */
#ifndef KVP_TESTS_PREFIX_CASES_H
#define KVP_TESTS_PREFIX_CASES_H

#include "tests/support/daemon.h"
#include "tests/support/probe.h"

/* Of the default model. */
#define BLOCK_TOKENS 32
#define BLOCK_BYTES (BLOCK_TOKENS * RIG_TOKEN_BYTES)

/* Gives this test's rigs a folder of their own, until prefix_teardown(). */
void prefix_use_folder(void);
void prefix_teardown(void);
const char *prefix_store_path(void);

/* A deadline that no healthy daemon misses. */
#define PATIENT_NS UINT64_C(60000000000)

/* Starts a daemon with @flags, to which this test's rigs attach, until prefix_teardown(). */
struct test_daemon *prefix_use_daemon(const char *flags, uint64_t deadline_ns);

struct kvp_namespace *prefix_space(const struct rig *rig, const char *weights);

/* Distinct for every seed. The caller frees them. */
int32_t *prefix_prompt(uint32_t seed, uint32_t nr_tokens);

/* An empty sequence in @space that will take its ids from @script. @policy may be NULL. */
struct shadow *prefix_shadow(const struct rig_model *model, struct kvp_namespace *space,
			     const char *policy, const int32_t *script);

/* Matches the first @nr_tokens of its script. */
uint32_t prefix_match(struct shadow *shadow, uint32_t nr_tokens);
uint32_t prefix_publish(const struct shadow *shadow);

/* As an engine would: matches, computes the rest and publishes. Returns what matched. */
uint32_t prefix_serve(struct shadow *shadow, uint32_t nr_tokens);

/* The same for a sequence of the rig's model, which is checked and freed. */
uint32_t prefix_request(struct rig *rig, struct kvp_namespace *space, const int32_t *prompt,
			uint32_t nr_tokens);

/* Only matches, and checks what it got. */
uint32_t prefix_peek(struct rig *rig, struct kvp_namespace *space, const int32_t *prompt,
		     uint32_t nr_tokens);

/* The same in a new pager without a disk, and the namespace "weights". */
uint32_t prefix_peek_anew(const int32_t *prompt, uint32_t nr_tokens);

void add_prefix_sharing_tests(Suite *suite);
void add_key_tests(Suite *suite);
void add_budget_tests(Suite *suite);
void add_restart_tests(Suite *suite);
void add_prefix_failure_tests(Suite *suite);
void add_lossy_prefix_tests(Suite *suite);
void add_attached_tests(Suite *suite);
void add_outage_tests(Suite *suite);
void add_prefix_stress_tests(Suite *suite);

#endif
