/*
 * trial.h - run an errand again and again, with a fault at each of its chances in turn.
 *
 * A call may fail only once the fault has struck, with an errno and a message that suit it. The
 * fault then ends, the pager is validated, and the same call must succeed. After each run the
 * library must hold nothing.
 *
 * A run that fails the test leaves its folder, NAME-FAULT-NTH-*. KVP_TEST_NTH repeats it alone,
 * and prints where the fault strikes and what the calls then say.
 */
#ifndef KVP_TESTS_FAULTS_TRIAL_H
#define KVP_TESTS_FAULTS_TRIAL_H

#include "tests/faults/verify.h"
#include "tests/support/inject.h"

#define TRIAL_PAGE_TOKENS 16

struct errand {
	const char *name;
	void (*run)(const struct errand *errand);
	const char *policy; /* one that starts with a comma has parameters for projections */
	bool is_attached; /* to a daemon, which all runs share */
};

struct trial {
	const struct errand *errand;
	enum rig_kind kind;
	enum fault fault;
	bool lasts;
	bool has_host_tier;
};

extern const struct errand errands[];
extern const int nr_errands;

/* Returns in how many runs the fault struck. */
uint32_t trial_sweep(const struct trial *trial);

/* The rest is for errands. Chances count from the first of these calls to the second. */
void trial_start_fault(void);
void trial_end_fault(void);

/* Whether the store may have stopped writing until it is reopened. */
bool trial_may_have_stopped_the_store(void);

/* The scene's pager and model. Closing validates. */
void trial_open(void);
void trial_close(void);

/* Checks the failure of @call, and ends the fault. */
void trial_excuse(const char *call, int err);
void trial_validate(void);

#define attempt(call) \
	do { \
		int err_ = (kvp_error_set("%s", ""), (call)); \
		if (err_) { \
			trial_excuse(#call, err_); \
			require_ok(call); \
		} \
		trial_validate(); \
	} while (0)

#endif
