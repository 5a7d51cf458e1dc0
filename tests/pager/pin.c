/* pin.c - pins, and block tables for an engine's own kernel. */
#include <unistd.h>

#include "base/half.h"
#include "pager/pager.h"
#include "tests/support/deferred.h"
#include "tests/support/engine.h"
#include "tests/support/probe.h"

static void fetch_page(const struct rig *rig, const void *data, uint16_t *out)
{
	if (rig->kind == RIG_CUDA)
		engine_download(&rig->model, out, data, RIG_PAGE_BYTES);
	else
		memcpy(out,
		       rig->kind == RIG_DEFERRED ? deferred_resolve(rig->pager->backend, data) :
						   data,
		       RIG_PAGE_BYTES);
}

/* Reads a page as an engine would, from the header's description alone. */
static void check_page(const struct rig *rig, const struct kvp_mapping *mapping,
		       const struct kvp_page_view *view, const float *keys, const float *values)
{
	uint16_t page[RIG_PAGE_BYTES / 2];
	const uint16_t *page_values = page + mapping->value_offset_bytes / 2;

	require(view->format == KVP_F16);
	fetch_page(rig, view->data, page);
	for (uint32_t slot = 0; slot < view->nr_tokens; slot++) {
		for (uint32_t d = 0; d < 32; d++) {
			size_t index = (size_t)(view->position + slot) * 32 + d;

			require(kvp_f16_to_float(page[(slot / 16 * 32 + d) * 16 + slot % 16]) ==
				keys[index]);
			require(kvp_f16_to_float(page_values[slot * mapping->value_pitch + d]) ==
				values[index]);
		}
	}
}

static void check_mapping(const struct rig *rig, const struct shadow *shadow, uint32_t layer,
			  const struct kvp_mapping *mapping, uint32_t first_token)
{
	uint32_t nr_tokens = shadow->layer_tokens[layer];

	require(mapping->nr_tables == 2 && mapping->page_tokens == 32);
	for (uint32_t head = 0; head < 2; head++) {
		const struct kvp_table_view *table = &mapping->tables[head];
		float *keys = shadow_rows(shadow, layer, head, false, 0, nr_tokens);
		float *values = shadow_rows(shadow, layer, head, true, 0, nr_tokens);
		uint32_t position = first_token;

		for (uint32_t i = 0; i < table->nr_pages; position += table->pages[i++].nr_tokens) {
			require(table->pages[i].position == position);
			check_page(rig, mapping, &table->pages[i], keys, values);
		}
		require(position == nr_tokens);
		free(keys);
		free(values);
	}
}

START_TEST(test_a_pinned_sequence_stays_in_ram_as_it_grows)
{
	struct rig *rig = rig_open(_i, 2 * MIB, 0);
	struct shadow *pinned = shadow_of_length(&rig->model, 500), *other;
	uint64_t nr_faulted;

	require_ok(kvp_seq_advise(pinned->seq, KVP_ADVICE_PAGEOUT));
	require_ok(kvp_seq_pin(pinned->seq));
	other = shadow_create(&rig->model, 0);
	for (int step = 0; step < 14; step++) {
		require_ok(shadow_grow(pinned, 10));
		require_ok(shadow_grow(other, 400));
	}
	require_ok(kvp_seq_advise(pinned->seq, KVP_ADVICE_PAGEOUT));
	ck_assert_uint_eq(rig_stats(rig).pinned_bytes, 640 * RIG_TOKEN_BYTES);
	nr_faulted = rig_stats(rig).pages_faulted;
	probe_all(pinned);
	ck_assert_uint_eq(rig_stats(rig).pages_faulted, nr_faulted);

	kvp_seq_unpin(pinned->seq);
	require_ok(shadow_grow(other, 2000));
	ck_assert_uint_eq(rig_stats(rig).pinned_bytes + shadow_stats(pinned).resident_bytes, 0);
	shadow_free(pinned);
	shadow_free(other);
	rig_close(rig);
}
END_TEST

START_TEST(test_pins_cannot_take_the_frames_that_others_need)
{
	struct rig *rig = rig_open(_i, 512 * KIB, 0);
	struct shadow *large = shadow_of_length(&rig->model, 2100);
	struct shadow *pinned = shadow_create(&rig->model, 0);
	const struct kvp_mapping *mapping;
	int err;

	require_error(kvp_seq_pin(large->seq), -ENOMEM, "pinned pages");
	require_error(kvp_seq_map(large->seq, 0, &mapping), -ENOMEM, "pinned pages");
	require_ok(kvp_seq_pin(pinned->seq));
	while (!(err = shadow_grow(pinned, 32)))
		;
	require_error(err, -ENOMEM, "pin");
	ck_assert_uint_gt(rig_stats(rig).pinned_bytes, 128 * KIB);
	probe_all(large);
	probe_all(pinned);
	shadow_free(large);
	shadow_free(pinned);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_mapped_layer_holds_still_under_pressure)
{
	struct rig *rig = rig_open(_i, 2 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 700), *child;
	const struct kvp_mapping *mapping;

	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	require_ok(kvp_seq_map(shadow->seq, 2, &mapping));
	require_ok(shadow_fork(shadow, &child));
	require_ok(shadow_grow(child, 6000));
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	check_mapping(rig, shadow, 2, mapping, 0);
	require_error(shadow_truncate(shadow, 5), -EBUSY, "mapped");
	require_error(shadow_begin(shadow, 1), -EBUSY, "mapped");
	probe_all(shadow);
	kvp_seq_unmap(shadow->seq, mapping);
	ck_assert_uint_eq(rig_stats(rig).pinned_bytes, 0);
	require_ok(shadow_truncate(shadow, 5));
	shadow_free(shadow);
	shadow_free(child);
	rig_close(rig);
}
END_TEST

START_TEST(test_an_engine_maps_layer_after_layer_of_a_cache_larger_than_ram)
{
	struct rig *rig = rig_open(_i, 2 * MIB, 0);
	struct rig_model model = rig_default_model();
	const struct kvp_mapping *mapping;
	struct shadow *shadow;

	model.layers[3].window = 100;
	rig_add_model(rig, &model);
	shadow = shadow_of_length(&model, 3000);
	require_ok(shadow_begin(shadow, 40));
	for (uint32_t layer = 0; layer < 4; layer++) {
		require_ok(shadow_append(shadow, layer, 40));
		require_ok(kvp_seq_map(shadow->seq, layer, &mapping));
		check_mapping(rig, shadow, layer, mapping, layer == 3 ? 2880 : 0);
		require_error(shadow_append(shadow, layer, 0), -EBUSY, "mapped");
		require_error(kvp_step_abort(shadow->seq), -EBUSY, "mapped");
		kvp_seq_unmap(shadow->seq, mapping);
	}
	require_ok(shadow_commit(shadow));
	/* Freeing ends a mapping too. */
	require_ok(kvp_seq_map(shadow->seq, 0, &mapping));
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_the_host_cannot_read_a_devices_frames)
{
	struct rig *rig = rig_open(_i, MIB, RIG_NO_DISK);
	struct shadow *shadow = shadow_of_length(&rig->model, 1);
	const struct kvp_mapping *mapping;
	int ends[2];

	require_ok(kvp_seq_map(shadow->seq, 0, &mapping));
	require(!pipe(ends));
	ck_assert_int_eq(write(ends[1], mapping->tables[0].pages[0].data, 1),
			 _i == RIG_DEFERRED ? -1 : 1);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_slots_of_pinned_pages_do_not_count_against_a_full_disk)
{
	struct rig *rig = rig_open(_i, MIB, 2 * MIB);
	struct shadow *swapped = shadow_of_length(&rig->model, 64);
	struct shadow *pinned = shadow_of_length(&rig->model, 480);
	struct shadow *growing = shadow_create(&rig->model, 0);
	int err;

	require_ok(kvp_seq_advise(swapped->seq, KVP_ADVICE_PAGEOUT));
	require_ok(kvp_seq_advise(pinned->seq, KVP_ADVICE_PAGEOUT));
	require_ok(kvp_seq_pin(pinned->seq));
	while (!(err = shadow_grow(growing, 32)))
		;
	/* The refusal comes from the step's beginning, and not from an append. */
	require_error(err, -ENOSPC, "limited to");
	probe_all(swapped);
	probe_all(growing);
	shadow_free(swapped);
	shadow_free(pinned);
	shadow_free(growing);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_layer_mapped_across_all_arenas_leaves_room_for_others)
{
	struct rig *rig = rig_open(_i, 4 * MIB, 0);
	struct rig_model wide = rig_default_model();
	struct shadow *mapped = shadow_create(&rig->model, 0),
		      *other = shadow_create(&rig->model, 0), *newcomer;
	const struct kvp_mapping *mapping;
	struct kvp_seq *child;
	int err, nr_forks = 0;

	wide.dtype = KVP_F32;
	rig_add_model(rig, &wide);
	newcomer = shadow_create(&wide, 0);
	/* Short of the watermark, so that every arena gets pages of the mapped layer. */
	for (int step = 0; step < 2 * 35; step++)
		require_ok(shadow_grow(step % 2 ? mapped : other, 32));
	ck_assert_uint_eq(rig_stats(rig).swap_bytes, 0);
	require_ok(kvp_seq_map(mapped->seq, 0, &mapping));
	require_ok(probe_step(&newcomer, 1, 40));
	while (!(err = kvp_seq_fork(other->seq, &child)))
		nr_forks++;
	require_error(err, -ENOMEM, "unmap");
	ck_assert_int_ge(nr_forks, 3);
	/* Reclaim stopped once it could free no arena, and did not take all that it could reach. */
	ck_assert_uint_lt(rig_stats(rig).swap_bytes, 3 * MIB / 2);
	check_mapping(rig, mapped, 0, mapping, 0);
	kvp_seq_unmap(mapped->seq, mapping);
	require_ok(kvp_seq_fork(other->seq, &child));
	shadow_free(mapped);
	shadow_free(other);
	shadow_free(newcomer);
	rig_close(rig);
}
END_TEST

Suite *kvp_pin_suite(void)
{
	Suite *suite = suite_create("pin");
	TCase *tcase = rig_case(suite, "pin", NULL);

	rig_add_test(tcase, test_a_pinned_sequence_stays_in_ram_as_it_grows);
	rig_add_test(tcase, test_pins_cannot_take_the_frames_that_others_need);
	rig_add_test(tcase, test_a_mapped_layer_holds_still_under_pressure);
	rig_add_test(tcase, test_an_engine_maps_layer_after_layer_of_a_cache_larger_than_ram);
	rig_add_test(tcase, test_the_host_cannot_read_a_devices_frames);
	rig_add_test(tcase, test_slots_of_pinned_pages_do_not_count_against_a_full_disk);
	rig_add_test(tcase, test_a_layer_mapped_across_all_arenas_leaves_room_for_others);
	return suite;
}
