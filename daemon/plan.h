/* plan.h - what each tenant gets of this machine, worked out before anything is changed. */
#ifndef KVP_DAEMON_PLAN_H
#define KVP_DAEMON_PLAN_H

#include "daemon/settings.h"

struct kvp_plan {
	uint64_t shares[KVP_NR_RESOURCES][KVP_MAX_TENANTS];
	uint32_t lobby_size;
};

/*
 * Raises this process's limit on descriptors, and fits the connections under it. It logs what
 * an operator should know: stores that will shrink or be left unused, and users who are shut out.
 */
int kvp_plan_make(const struct kvp_settings *settings, struct kvp_plan *plan);

/* Writes the plan as an INI file, without its passwords. */
void kvp_plan_print(const struct kvp_settings *settings, const struct kvp_plan *plan, FILE *out);

#endif
