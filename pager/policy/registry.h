/* registry.h - the scorers that a policy can name: the built-in ones, and the user's. */
#ifndef KVP_PAGER_POLICY_REGISTRY_H
#define KVP_PAGER_POLICY_REGISTRY_H

#include "pager/pager.h"

struct kvp_spec;

/* Needs the lock. Sets the spec's scorer from its name. */
int kvp_scorers_find(struct kvp_pager *pager, struct kvp_spec *spec);

void kvp_scorers_destroy(struct kvp_pager *pager);

#endif
