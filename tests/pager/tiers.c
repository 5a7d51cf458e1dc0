/* tiers.c - pages between a device, RAM and the disk. */
#include <fcntl.h>
#include <unistd.h>

#include "pager/host_tier.h"
#include "pager/seq.h"
#include "tests/support/probe.h"

#define DEVICE_BYTES (512 * KIB)
#define RAM_BYTES (2 * MIB)

/* Tokens that take about so much. */
#define TOKENS_OF(bytes) ((bytes) / RIG_TOKEN_BYTES)

static struct rig *open_rig(int kind, uint64_t disk_bytes)
{
	return rig_open_tiers(kind, DEVICE_BYTES, RAM_BYTES, disk_bytes);
}

static void close_rig(struct rig *rig)
{
	ck_assert_uint_le(rig_tier_stats(rig).device_peak_bytes, DEVICE_BYTES);
	ck_assert_uint_le(rig_tier_stats(rig).resident_peak_bytes, RAM_BYTES);
	rig_close(rig);
}

static void decode(struct rig *rig, struct shadow *shadow, int nr_steps)
{
	while (nr_steps--) {
		require_ok(probe_step(&shadow, 1, 1));
		settle_pager(rig->pager);
	}
}

static uint32_t tokens_in(const struct shadow *shadow, enum kvp_tier tier)
{
	struct kvp_kept_token *tokens = test_alloc(shadow->nr_tokens, sizeof(*tokens));
	uint32_t nr_tokens, nr_found = 0, nr_streams = shadow->model->nr_layers * 2;

	for (uint32_t stream = 0; stream < nr_streams; stream++) {
		require_ok(kvp_seq_read_head(shadow->seq, stream / 2, stream % 2, shadow->nr_tokens,
					     tokens, NULL, NULL, &nr_tokens));
		for (uint32_t i = 0; i < nr_tokens; i++)
			nr_found += tokens[i].tier == tier;
	}
	free(tokens);
	return nr_found / kvp_max(nr_streams, 1);
}

START_TEST(test_what_fits_the_device_never_leaves_it)
{
	struct rig *rig = open_rig(_i, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 200);

	decode(rig, shadow, 2);
	ck_assert_uint_eq(tokens_in(shadow, KVP_TIER_DEVICE), 202);
	ck_assert_uint_eq(rig_tier_stats(rig).pages_offloaded, 0);
	ck_assert_uint_eq(rig_tier_stats(rig).frame_bytes, 0);
	shadow_free(shadow);
	close_rig(rig);
}
END_TEST

START_TEST(test_ram_takes_what_the_device_cannot_before_the_disk_does)
{
	struct rig *rig = open_rig(_i, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, TOKENS_OF(MIB));
	struct kvp_stats stats;

	decode(rig, shadow, 3);
	probe_all(shadow);
	stats = rig_tier_stats(rig);
	ck_assert_uint_ge(stats.host_tier_bytes, MIB - DEVICE_BYTES);
	ck_assert_uint_ge(stats.pages_onloaded * RIG_PAGE_BYTES, 3 * (MIB - DEVICE_BYTES));
	/* Clean pages keep their copy, so nothing but last pages is sent twice. */
	ck_assert_uint_le(stats.pages_offloaded * RIG_PAGE_BYTES, MIB + 32 * RIG_PAGE_BYTES);
	ck_assert_uint_gt(stats.pages_read_ahead, stats.pages_onloaded / 2);
	ck_assert_uint_eq(stats.pages_spilled, 0);
	ck_assert_uint_eq(tokens_in(shadow, KVP_TIER_DISK), 0);
	shadow_free(shadow);
	close_rig(rig);
}
END_TEST

/* Under LRU, RAM would hold just the pages that are needed last. */
START_TEST(test_a_scan_of_three_tiers_reads_only_the_overflow_from_disk)
{
	struct rig *rig = open_rig(_i, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, TOKENS_OF(3 * MIB));
	struct kvp_stats before, after;

	decode(rig, shadow, 2);
	before = rig_tier_stats(rig);
	decode(rig, shadow, 2);
	after = rig_tier_stats(rig);
	ck_assert_uint_gt(after.disk_read_bytes - before.disk_read_bytes, MIB);
	ck_assert_uint_lt(after.disk_read_bytes - before.disk_read_bytes, 3 * MIB);
	ck_assert_uint_le(after.pages_spilled - before.pages_spilled, 32);
	probe_all(shadow);
	shadow_free(shadow);
	close_rig(rig);
}
END_TEST

START_TEST(test_an_idle_sequence_sinks_to_disk_and_rises_when_it_runs_again)
{
	struct rig *rig = open_rig(_i, 0);
	struct shadow *shadows[2] = { shadow_of_length(&rig->model, TOKENS_OF(1200 * KIB)),
				      shadow_of_length(&rig->model, TOKENS_OF(1200 * KIB)) };

	for (int turn = 0; turn < 3; turn++) {
		struct shadow *running = shadows[turn % 2], *idle = shadows[1 - turn % 2];

		decode(rig, running, 8);
		ck_assert_uint_lt(tokens_in(running, KVP_TIER_DISK), running->nr_tokens / 20);
		ck_assert_uint_gt(tokens_in(idle, KVP_TIER_DISK), idle->nr_tokens / 4);
		ck_assert_uint_eq(tokens_in(idle, KVP_TIER_DEVICE), 0);
	}
	for (int i = 0; i < 2; i++) {
		probe_all(shadows[i]);
		shadow_free(shadows[i]);
	}
	close_rig(rig);
}
END_TEST

START_TEST(test_without_a_disk_both_budgets_fill_and_then_a_step_is_refused)
{
	struct rig *rig = open_rig(_i, RIG_NO_DISK);
	struct shadow *shadow = shadow_create(&rig->model, 0);
	int err;

	while (!(err = shadow_begin(shadow, 64))) {
		for (uint32_t layer = 0; layer < rig->model.nr_layers; layer++)
			require_ok(shadow_append(shadow, layer, 64));
		require_ok(shadow_commit(shadow));
	}
	require_error(err, -ENOMEM, "raise either budget");
	ck_assert_uint_gt(shadow->nr_tokens, TOKENS_OF((DEVICE_BYTES + RAM_BYTES) * 3 / 4));
	probe_all(shadow);
	require_ok(shadow_truncate(shadow, shadow->nr_tokens - 40));
	require_ok(probe_step(&shadow, 1, 20));
	shadow_free(shadow);
	close_rig(rig);
}
END_TEST

START_TEST(test_the_ram_budget_shrinks_and_grows_under_a_device)
{
	struct rig *rig = rig_open_tiers(_i, DEVICE_BYTES, 64 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, TOKENS_OF(2 * MIB));

	require_error(kvp_pager_set_budget(rig->pager, 64 * KIB), -ENOMEM, "RAM budget of 64");
	ck_assert_uint_eq(rig_tier_stats(rig).budget_bytes, 64 * MIB);
	require_ok(kvp_pager_set_budget(rig->pager, MIB));
	ck_assert_uint_le(rig_tier_stats(rig).resident_bytes, MIB);
	ck_assert_uint_gt(tokens_in(shadow, KVP_TIER_DISK), TOKENS_OF(MIB / 2));
	ck_assert_uint_gt(tokens_in(shadow, KVP_TIER_RAM), TOKENS_OF(MIB / 2));
	probe_all(shadow);

	require_ok(kvp_pager_set_budget(rig->pager, 8 * MIB));
	decode(rig, shadow, 2);
	ck_assert_uint_eq(tokens_in(shadow, KVP_TIER_DISK), 0);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_ram_that_holds_the_only_copies_is_not_given_up)
{
	struct rig *rig = open_rig(_i, RIG_NO_DISK);
	struct shadow *shadow = shadow_of_length(&rig->model, TOKENS_OF(1500 * KIB));

	require_error(kvp_pager_set_budget(rig->pager, MIB), -ENOMEM, "RAM budget of 1");
	decode(rig, shadow, 1);
	probe_all(shadow);
	shadow_free(shadow);
	close_rig(rig);
}
END_TEST

START_TEST(test_a_disk_that_takes_no_writes_leaves_ram_working)
{
	struct rig *rig = open_rig(_i, 0);
	struct shadow *idle = shadow_of_length(&rig->model, TOKENS_OF(MIB));
	struct shadow *running = shadow_create(&rig->model, 0);
	int err = 0;

	/* The file has its size by now, so only the writes fail. */
	require_ok(shadow_begin(running, TOKENS_OF(4 * MIB)));
	shadow_abort(running);
	settle_pager(rig->pager);
	require(dup2(open("/dev/null", O_RDONLY), rig_swap_fd(rig)) >= 0);
	while (!err)
		err = shadow_grow(running, 32);
	require_error(err, -ENOSPC, "takes no writes");
	ck_assert_uint_gt(running->nr_tokens, TOKENS_OF(MIB / 2));
	probe_all(idle);
	probe_all(running);
	shadow_free(idle);
	require_ok(shadow_grow(running, 256));
	shadow_free(running);
	close_rig(rig);
}
END_TEST

START_TEST(test_a_page_that_the_disk_damaged_is_not_kept_in_ram)
{
	struct rig *rig = open_rig(_i, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, TOKENS_OF(MIB));
	uint64_t file_bytes;

	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	require_ok(kvp_pager_set_budget(rig->pager, 256 * KIB));
	require_ok(kvp_pager_set_budget(rig->pager, RAM_BYTES));
	settle_pager(rig->pager);
	file_bytes = rig_tier_stats(rig).swap_file_bytes;
	require(!ftruncate(rig_swap_fd(rig), 0) && !ftruncate(rig_swap_fd(rig), (off_t)file_bytes));
	for (int attempt = 0; attempt < 2; attempt++)
		require_error(probe_layer(&shadow, 1, 1, 1), -EIO, "is damaged");
	shadow_free(shadow);
	close_rig(rig);
}
END_TEST

/* Keeps transfers in flight until it is opened, or a change of the RAM budget waits for them. */
static struct {
	struct kvp_pager *pager;
	int (*wait_transfer)(struct kvp_backend *backend, enum kvp_direction direction);
	bool is_open; /* under the pager's lock */
} gate;

static int wait_at_gate(struct kvp_backend *backend, enum kvp_direction direction)
{
	for (bool is_open = false; !is_open; usleep(100)) {
		pthread_mutex_lock(&gate.pager->lock);
		is_open = gate.is_open |= gate.pager->host->resizing;
		pthread_mutex_unlock(&gate.pager->lock);
	}
	return gate.wait_transfer(backend, direction);
}

/* Returns whether it was open already. */
static bool set_gate(bool is_open)
{
	bool was_open;

	pthread_mutex_lock(&gate.pager->lock);
	was_open = gate.is_open;
	gate.is_open = is_open;
	pthread_mutex_unlock(&gate.pager->lock);
	return was_open;
}

/* A sequence whose pages are stuck on their way from RAM to the device. */
static struct shadow *shadow_at_gate(struct rig *rig, uint32_t nr_tokens)
{
	struct kvp_backend_ops *ops = (struct kvp_backend_ops *)rig->pager->backend->ops;
	struct shadow *shadow;

	gate.pager = rig->pager;
	gate.wait_transfer = ops->wait_transfer;
	ops->wait_transfer = wait_at_gate;
	set_gate(true);
	shadow = shadow_of_length(&rig->model, nr_tokens);
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	set_gate(false);
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_WILLNEED));
	while (!rig_tier_stats(rig).pages_read_ahead)
		usleep(100);
	return shadow;
}

/* While it waited, another thread's appends would find RAM full. */
START_TEST(test_a_ram_budget_too_small_for_an_open_step_is_never_in_force)
{
	struct rig *rig = open_rig(RIG_DEFERRED, RIG_NO_DISK);
	struct shadow *arriving = shadow_at_gate(rig, 32), *running = shadow_create(&rig->model, 0);

	require_ok(shadow_begin(running, TOKENS_OF(1500 * KIB)));
	require_error(kvp_pager_set_budget(rig->pager, MIB), -ENOMEM, "RAM");
	require(!set_gate(true));
	shadow_free(running);
	shadow_free(arriving);
	close_rig(rig);
}
END_TEST

START_TEST(test_a_lower_ram_budget_waits_for_pages_that_are_being_read)
{
	struct rig *rig = rig_open_tiers(RIG_DEFERRED, 64 * MIB, RAM_BYTES, 0);
	struct shadow *shadow = shadow_at_gate(rig, TOKENS_OF(MIB));

	require_ok(kvp_pager_set_budget(rig->pager, 512 * KIB));
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_ram_that_policies_have_left_goes_to_other_sequences)
{
	struct rig *rig = open_rig(RIG_DEFERRED, RIG_NO_DISK);
	uint32_t nr_tokens[2];

	for (int i = 0; i < 2; i++) {
		struct shadow *shadow = shadow_create(&rig->model, 0);

		while (!shadow_grow(shadow, 64))
			;
		nr_tokens[i] = shadow->nr_tokens;
		shadow_free(shadow);
		shadow = shadow_create_lossy(&rig->model, "h2o");
		require_ok(probe_step(&shadow, 1, 8));
		shadow_free(shadow);
	}
	ck_assert_uint_eq(nr_tokens[1], nr_tokens[0]);
	close_rig(rig);
}
END_TEST

START_TEST(test_lossy_pages_can_fill_a_large_ram_within_the_limit_on_mappings)
{
	const uint64_t ram_bytes = 1024 * (1024 * MIB);
	struct rig *rig = rig_open_tiers(RIG_DEFERRED, DEVICE_BYTES, ram_bytes, RIG_NO_DISK);

	ck_assert_uint_lt(ram_bytes / rig->pager->host->pool.fine_arena_bytes, 65530 / 2);
	rig_close(rig);
}
END_TEST

/* Looking through the next layers would triple the host's work for a resident batch. */
START_TEST(test_a_step_looks_ahead_only_once_some_page_has_left)
{
	struct rig *rig = open_rig(RIG_DEFERRED, RIG_NO_DISK);
	struct shadow *shadow = shadow_of_length(&rig->model, 100);

	require_ok(shadow_begin(shadow, 1));
	require(shadow->seq->stays_resident);
	require_ok(shadow_append(shadow, 0, 1));
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	require_ok(probe_layer(&shadow, 1, 0, 1));
	ck_assert_uint_gt(shadow->seq->tables[2].nr_window, 0);
	shadow_abort(shadow);
	require_ok(shadow_begin(shadow, 1));
	require(!shadow->seq->stays_resident);
	shadow_free(shadow);
	close_rig(rig);
}
END_TEST

START_TEST(test_budgets_and_flags_are_checked)
{
	struct kvp_config config = KVP_INIT(kvp_config, .flags = 1u << 31);
	struct rig *rig = rig_open(RIG_CPU, MIB, RIG_NO_DISK);
	struct kvp_pager *pager;

	require_error(kvp_pager_open(&config, &pager), -EINVAL, "flags");
	require_error(kvp_pager_set_device_budget(rig->pager, MIB), -EINVAL, "without a device");
	rig_close(rig);
	rig = open_rig(RIG_DEFERRED, RIG_NO_DISK);
	require_error(kvp_pager_set_device_budget(rig->pager, 1), -EINVAL, "a device budget of 1");
	close_rig(rig);
}
END_TEST

Suite *kvp_tiers_suite(void)
{
	Suite *suite = suite_create("tiers");
	TCase *tcase = rig_case(suite, "tiers", NULL);

	rig_add_device_test(tcase, test_what_fits_the_device_never_leaves_it);
	rig_add_device_test(tcase, test_ram_takes_what_the_device_cannot_before_the_disk_does);
	rig_add_device_test(tcase, test_a_scan_of_three_tiers_reads_only_the_overflow_from_disk);
	rig_add_device_test(tcase,
			    test_an_idle_sequence_sinks_to_disk_and_rises_when_it_runs_again);
	rig_add_device_test(tcase,
			    test_without_a_disk_both_budgets_fill_and_then_a_step_is_refused);
	rig_add_device_test(tcase, test_the_ram_budget_shrinks_and_grows_under_a_device);
	rig_add_device_test(tcase, test_ram_that_holds_the_only_copies_is_not_given_up);
	rig_add_device_test(tcase, test_a_disk_that_takes_no_writes_leaves_ram_working);
	rig_add_device_test(tcase, test_a_page_that_the_disk_damaged_is_not_kept_in_ram);
	tcase_add_test(tcase, test_budgets_and_flags_are_checked);
	tcase_add_test(tcase, test_a_ram_budget_too_small_for_an_open_step_is_never_in_force);
	tcase_add_test(tcase, test_a_lower_ram_budget_waits_for_pages_that_are_being_read);
	tcase_add_test(tcase, test_ram_that_policies_have_left_goes_to_other_sequences);
	tcase_add_test(tcase, test_lossy_pages_can_fill_a_large_ram_within_the_limit_on_mappings);
	tcase_add_test(tcase, test_a_step_looks_ahead_only_once_some_page_has_left);
	return suite;
}
