/*
 * verify.h - hold a sequence of the scene to its shadow, as far as its policy promises.
 *
 * No fault is injected meanwhile.
 */
#ifndef KVP_TESTS_FAULTS_VERIFY_H
#define KVP_TESTS_FAULTS_VERIFY_H

#include "tests/latent/fixture.h"

/* Its length, its ids, and every token that it holds. Keys must not be shifted. */
void verify_tokens(const struct shadow *shadow);

/* Right after the call, against the reference over the tokens that were read. */
manner_check_fn verify_item;

/* Once a fault has struck, waits for the transfers that may yet fail by it. */
void verify_await_faults(void);

/* Whether the policy may drop tokens for good. */
bool verify_may_forget(const struct shadow *shadow);

#endif
