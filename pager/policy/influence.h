/*
 * influence.h - how much the output would change if a token were wrong or gone.
 *
 * Taking a token with weight a out of a softmax moves the output o by about
 * a * (v - o), and so does noise in its key. Errors of different tokens add as
 * squares. A token's influence is therefore a^2 * |v - o|^2, averaged over
 * recent queries, and set against the size of its layer's outputs.
 */
#ifndef KVP_PAGER_POLICY_INFLUENCE_H
#define KVP_PAGER_POLICY_INFLUENCE_H

#include "pager/policy/parts.h"

/* Settles what a first prompt left provisional. Reads pages, and uses the workspace. */
int kvp_influence_settle(const struct kvp_pass *pass, struct kvp_table *table);

/*
 * Leaves the table's tokens in the workspace's picks, by rising position, and
 * their expected influence, which is above 0, in its scores. Returns how many.
 */
uint32_t kvp_influence_forecast(const struct kvp_pass *pass, const struct kvp_table *table);

#endif
