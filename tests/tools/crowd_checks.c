/* crowd_checks.c - the judges of kvpager load --daemon, each shown a fault that it must see. */
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/test.h"
#include "tests/tools/cases.h"
#include "tools/crowd/target.h"

#define KEY 3

static uint64_t write_key(struct kvp_ledger *ledger, uint64_t era)
{
	uint64_t version = kvp_ledger_issue(ledger, KEY);

	kvp_ledger_answered(ledger, KEY, era);
	return version;
}

static bool may_give(const struct kvp_ledger *ledger, uint64_t version, uint64_t era)
{
	return !kvp_ledger_judge(ledger, KEY, version, era);
}

START_TEST(test_only_a_crash_excuses_a_replaced_value)
{
	struct kvp_ledger ledger = { 0 };
	uint64_t older = write_key(&ledger, 1), newer = write_key(&ledger, 1);

	require(may_give(&ledger, newer, 1));
	require(!may_give(&ledger, older, 1));
	require(may_give(&ledger, older, 2) && may_give(&ledger, older, KVP_NO_ERA));
	require(!may_give(&ledger, 0, 2) && !may_give(&ledger, newer + 1, 2));
}
END_TEST

START_TEST(test_nothing_excuses_a_value_from_before_a_flush)
{
	struct kvp_ledger ledger = { 0 };
	uint64_t older = write_key(&ledger, 1), flushed = write_key(&ledger, 1), newer;

	kvp_ledger_flushed(&ledger, true);
	newer = write_key(&ledger, 1);
	require(!may_give(&ledger, older, 2));
	require(may_give(&ledger, flushed, 2) && may_give(&ledger, newer, 2));
	kvp_ledger_invalidated(&ledger);
	require(!may_give(&ledger, newer, 2));
	require(may_give(&ledger, write_key(&ledger, 2), 2));
}
END_TEST

START_TEST(test_a_flush_does_not_vouch_for_what_was_reported_lost_or_is_anothers)
{
	struct kvp_ledger ledger = { 0 };
	uint64_t older = write_key(&ledger, 1);

	write_key(&ledger, 1);
	if (_i)
		kvp_ledger_inherit(&ledger);
	else
		kvp_ledger_flushed(&ledger, false);
	kvp_ledger_flushed(&ledger, true);
	require(may_give(&ledger, older, 2));
	require(!may_give(&ledger, older, 1));
}
END_TEST

START_TEST(test_an_unanswered_put_may_come_late_only_if_its_pager_has_gone)
{
	struct kvp_ledger ledger = { 0 };
	uint64_t older = write_key(&ledger, 1), unanswered = kvp_ledger_issue(&ledger, KEY);

	require(may_give(&ledger, older, 1) && may_give(&ledger, unanswered, 1));
	if (_i)
		kvp_ledger_inherit(&ledger);
	write_key(&ledger, 1);
	require(may_give(&ledger, unanswered, 1) == _i);
	require(!may_give(&ledger, older, 1));
}
END_TEST

static struct kvp_holdings own_holdings(void)
{
	struct kvp_holdings holdings = { .known = true, .budget_bytes = GIB };

	require(kvp_census_take(getpid(), &holdings.census));
	return holdings;
}

static void require_leak(const struct kvp_holdings *before, struct kvp_holdings after,
			 const char *what)
{
	require_error(kvp_holdings_check(before, &after), -EIO, what);
}

START_TEST(test_one_descriptor_or_shared_mapping_is_a_leak)
{
	struct kvp_holdings before = own_holdings(), after;
	int fd = memfd_create("window", MFD_CLOEXEC);
	void *window = mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0);

	require(window != MAP_FAILED);
	require_leak(&before, own_holdings(), "descriptors");
	close(fd);
	require_leak(&before, own_holdings(), "shared mappings");
	munmap(window, 4096);
	after = own_holdings();
	require_ok(kvp_holdings_check(&before, &after));
}
END_TEST

START_TEST(test_buffers_threads_and_memory_can_leak_too)
{
	struct kvp_holdings before = own_holdings(), after;

	require(before.census.threads && before.census.resident_bytes > 100 * KIB);
	before.census.sanitized = false;
	before.census.resident_bytes = GIB;
	after = before;
	after.connections++;
	require_leak(&before, after, "connections");
	after = before;
	after.buffer_bytes++;
	require_leak(&before, after, "buffers");
	after = before;
	after.census.threads += 16;
	require_leak(&before, after, "threads");
	after = before;
	after.census.mappings += 2000;
	require_leak(&before, after, "mappings");
	after = before;
	after.census.resident_bytes += 64 * MIB;
	require_leak(&before, after, "resident");
}
END_TEST

TCase *kvp_crowd_checks_case(void)
{
	TCase *tcase = tcase_create("crowd checks");

	tcase_add_test(tcase, test_only_a_crash_excuses_a_replaced_value);
	tcase_add_test(tcase, test_nothing_excuses_a_value_from_before_a_flush);
	tcase_add_loop_test(
		tcase, test_a_flush_does_not_vouch_for_what_was_reported_lost_or_is_anothers, 0, 2);
	tcase_add_loop_test(tcase, test_an_unanswered_put_may_come_late_only_if_its_pager_has_gone,
			    0, 2);
	tcase_add_test(tcase, test_one_descriptor_or_shared_mapping_is_a_leak);
	tcase_add_test(tcase, test_buffers_threads_and_memory_can_leak_too);
	return tcase;
}
