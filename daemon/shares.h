/* shares.h - divide a total among the tenants: quotas first, and the rest evenly. */
#ifndef KVP_DAEMON_SHARES_H
#define KVP_DAEMON_SHARES_H

#include "daemon/settings.h"

#define KVP_DEFAULT_MAX_CONNECTIONS 1024

/*
 * Fills @shares, [nr_tenants]. A total that was not given grows to fit the quotas. The disk has
 * no default, so there a tenant that nothing is said of gets 0.
 */
int kvp_shares_plan(const struct kvp_settings *settings, enum kvp_resource resource,
		    uint64_t *shares);

#endif
