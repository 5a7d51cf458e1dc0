/* request.c - keep the books on requests that move pages between tiers. */
#include "pager/request.h"

#include "pager/budget.h"
#include "pager/host_tier.h"
#include "pager/transfer.h"

/* More writes in flight would gain no bandwidth, and reads would queue behind them. */
#define MAX_DISK_WRITES 8

bool kvp_disk_takes_writes(const struct kvp_pager *pager)
{
	return pager->swap && !pager->write_error &&
	       pager->nr_writes < kvp_min(pager->plan.max_transfers, MAX_DISK_WRITES);
}

void kvp_request_begin(struct kvp_pager *pager, bool write)
{
	pager->nr_writes += write;
	pager->nr_reads += !write;
	pager->transfer_bytes += kvp_transfer_cost(pager);
	kvp_budget_note_peak(pager);
}

void kvp_request_end(struct kvp_pager *pager, bool write, int err)
{
	if (write && err)
		pager->write_error = err;
	pager->nr_writes -= write;
	pager->nr_reads -= !write;
	pager->transfer_bytes -= kvp_transfer_cost(pager);
}

static void count(struct kvp_stats *stats, const struct kvp_cluster *cluster, int err,
		  uint64_t damaged)
{
	uint64_t bytes = (uint64_t)cluster->nr_pages * cluster->page_bytes;

	stats->checksum_errors += __builtin_popcountll(damaged);
	if (err) {
		stats->io_errors++;
	} else if (cluster->write) {
		stats->disk_writes++;
		stats->disk_written_bytes += bytes;
		stats->pages_spilled += cluster->nr_pages;
	} else {
		stats->disk_reads++;
		stats->disk_read_bytes += bytes;
		stats->pages_faulted += cluster->nr_pages;
	}
}

/* A dying disk fails without end, so only the 1st, 2nd, 4th, 8th... failure is logged. */
static void log_failure(struct kvp_pager *pager, const char *what, const char *cause)
{
	uint64_t nr_failures;

	pthread_mutex_lock(&pager->lock);
	nr_failures = ++pager->nr_failed_transfers;
	pthread_mutex_unlock(&pager->lock);
	if (!(nr_failures & (nr_failures - 1)))
		kvp_pager_log(pager, KVP_LOG_ERROR, "a %s failed (%llu so far): %s", what,
			      (unsigned long long)nr_failures, cause);
}

void kvp_request_enter(struct kvp_pager *pager, const struct kvp_cluster *cluster, int err,
		       uint64_t damaged)
{
	if (cluster && (err || damaged))
		log_failure(pager, cluster->write ? "swap write" : "swap read",
			    err ? kvp_strerror(err) : "wrong checksum");
	pthread_mutex_lock(&pager->lock);
	if (cluster)
		count(&pager->stats, cluster, err, damaged);
}

int kvp_request_device_failed(struct kvp_pager *pager, int err)
{
	pthread_mutex_lock(&pager->lock);
	kvp_host_tier_fail(pager, err);
	pthread_mutex_unlock(&pager->lock);
	log_failure(pager, "copy between the device and RAM", kvp_error_message());
	return KVP_HOST_FAILED;
}
