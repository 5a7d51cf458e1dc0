/* shares.c - divide a total among the tenants. */
#include "daemon/shares.h"

#include <errno.h>
#include <inttypes.h>

#include "base/error.h"
#include "blockstore/store/store.h"
#include "daemon/tenant.h"
#include "pager/host.h"

/* The engines beside it need memory too. */
#define DEFAULT_RAM_SHARE 4
/* Keeps the sum of all quotas from wrapping. */
#define MAX_AMOUNT (UINT64_C(1) << 55)

static const struct {
	const char *key;
	uint64_t least; /* for one tenant */
} resources[] = {
	[KVP_RESOURCE_RAM] = { "ram", KVP_TENANT_MIN_RAM_BYTES },
	[KVP_RESOURCE_DISK] = { "disk-size", KVP_STORE_MIN_BYTES },
	[KVP_RESOURCE_CONNECTIONS] = { "max-connections", 1 },
};

static uint64_t quota_of(const struct kvp_tenant_settings *tenant, enum kvp_resource resource)
{
	return (uint64_t[]){ tenant->ram_bytes, tenant->disk_bytes,
			     tenant->max_connections }[resource];
}

static uint64_t total_of(const struct kvp_settings *settings, enum kvp_resource resource)
{
	return (uint64_t[]){ settings->ram_bytes, settings->disk_bytes,
			     settings->max_connections }[resource];
}

static struct kvp_size_text format(enum kvp_resource resource, uint64_t amount)
{
	struct kvp_size_text out = kvp_size_format(amount);

	if (resource == KVP_RESOURCE_CONNECTIONS)
		snprintf(out.text, sizeof(out.text), "%" PRIu32, (uint32_t)amount);
	return out;
}

static int check_quota(const struct kvp_settings *settings,
		       const struct kvp_tenant_settings *tenant, enum kvp_resource resource)
{
	uint64_t quota = quota_of(tenant, resource), least = resources[resource].least;

	if (quota < least || quota > MAX_AMOUNT)
		return kvp_fail(-EINVAL, "tenant \"%s\": %s is %s, and must be from %s to %s",
				tenant->name, resources[resource].key, format(resource, quota).text,
				format(resource, least).text, format(resource, MAX_AMOUNT).text);
	if (resource == KVP_RESOURCE_DISK && !settings->disk_dir)
		return kvp_fail(
			-EINVAL,
			"%.200s, line %d: tenant \"%s\" has a disk-size, but there is no disk "
			"folder; give --disk",
			settings->config_file, tenant->line, tenant->name);
	return 0;
}

static int refuse_total(enum kvp_resource resource, uint64_t total, uint64_t promised,
			uint32_t nr_sharing)
{
	const char *key = resources[resource].key;
	uint64_t least = resources[resource].least;

	if (promised > total)
		return kvp_fail(-EINVAL, "%s is %s, but the tenants' quotas add up to %s", key,
				format(resource, total).text, format(resource, promised).text);
	if (!promised && nr_sharing == 1)
		return kvp_fail(-EINVAL, "%s is %s, and the least is %s", key,
				format(resource, total).text, format(resource, least).text);
	return kvp_fail(-EINVAL,
			"%s is %s and quotas take %s, which is too little for %" PRIu32
			" more tenant%s of at least %s",
			key, format(resource, total).text, format(resource, promised).text,
			nr_sharing, nr_sharing == 1 ? "" : "s", format(resource, least).text);
}

/* Where quotas leave little of it, the others get what they would have had without those. */
static uint64_t default_share(const struct kvp_settings *settings, enum kvp_resource resource,
			      uint64_t promised, uint32_t nr_sharing)
{
	uint64_t total = resource == KVP_RESOURCE_RAM ?
				 kvp_host_memory_bytes() / DEFAULT_RAM_SHARE :
				 KVP_DEFAULT_MAX_CONNECTIONS;

	if (resource == KVP_RESOURCE_DISK)
		return 0;
	return kvp_max(
		kvp_max(kvp_excess(total, promised) / nr_sharing, total / settings->nr_tenants),
		resources[resource].least);
}

int kvp_shares_plan(const struct kvp_settings *settings, enum kvp_resource resource,
		    uint64_t *shares)
{
	uint64_t total = total_of(settings, resource), promised = 0, share = 0;
	uint32_t nr_sharing = 0;

	if (resource == KVP_RESOURCE_DISK && total && !settings->disk_dir)
		return kvp_fail(-EINVAL, "disk-size was given without a disk folder; give --disk");
	for (uint32_t i = 0; i < settings->nr_tenants; i++) {
		shares[i] = quota_of(&settings->tenants[i], resource);
		if (shares[i] && check_quota(settings, &settings->tenants[i], resource))
			return -EINVAL;
		promised += shares[i];
		nr_sharing += !shares[i];
	}
	if (total && total < promised + nr_sharing * resources[resource].least)
		return refuse_total(resource, total, promised, nr_sharing);
	if (nr_sharing)
		share = total ? (total - promised) / nr_sharing :
				default_share(settings, resource, promised, nr_sharing);
	for (uint32_t i = 0; i < settings->nr_tenants; i++)
		shares[i] = shares[i] ? shares[i] : share;
	return 0;
}
