/* gather.c - collect tokens from any slots of a table into host memory. */
#include "pager/gather.h"

#include <string.h>

#include "base/order.h"
#include "pager/scan.h"

/* Narrow heads are padded, so a quantized page can outgrow an f32 one. */
#define PADDING_BYTES_PER_TOKEN 128

static uint64_t page_room(const struct kvp_layout *layout)
{
	return kvp_page_bytes(layout, KVP_FORMAT_F32) +
	       (uint64_t)layout->page_tokens * PADDING_BYTES_PER_TOKEN;
}

static uint64_t rows_room(const struct kvp_layout *layout, uint32_t dim)
{
	return kvp_round_up(
		kvp_max(KVP_SAMPLE_TOKENS, layout->page_tokens + 2) * dim * sizeof(float), 64);
}

uint64_t kvp_staging_bytes(const struct kvp_layout *layout)
{
	return page_room(layout) + rows_room(layout, layout->key_dim) +
	       rows_room(layout, layout->value_dim);
}

struct kvp_staging kvp_staging_at(void *memory, const struct kvp_layout *layout)
{
	float *keys = (void *)((char *)memory + page_room(layout));

	return (struct kvp_staging){ memory, keys,
				     keys + rows_room(layout, layout->key_dim) / sizeof(float) };
}

uint32_t kvp_pick_all(const struct kvp_table *table, uint64_t *picks)
{
	uint32_t nr_picks = 0;

	for (uint32_t slot = 0; slot < table->nr_slots; slot++) {
		uint32_t position = table->ledger->positions[slot];

		picks[nr_picks] = kvp_pick(position, slot);
		nr_picks += !(position & KVP_HOLE);
	}
	return nr_picks;
}

struct gatherer {
	struct kvp_scan scan;
	struct kvp_move move;
};

static int move_tokens(struct kvp_scan *scan, const struct kvp_run *runs, uint32_t nr_runs)
{
	struct kvp_move *move = &container_of(scan, struct gatherer, scan)->move;
	const struct kvp_table *table = scan->ranges[0].table;
	struct kvp_backend *backend = scan->pager->backend;
	uint32_t index = runs[nr_runs - 1].first_page;

	move->from = (struct kvp_coded_page){
		table->refs[index].data,
		table->ledger->extras[index].scales,
		table->refs[index].format,
	};
	return backend->ops->move(backend, &scan->order, &table->ledger->layer->layout, move, 1);
}

/* A page at a time, so that one free frame is enough however the picks are scattered. */
int kvp_gather(struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks,
	       const struct kvp_coded_page *to, struct kvp_coding_error *errors)
{
	uint64_t by_slot[KVP_LAYOUT_MAX_TOKENS], spare[KVP_LAYOUT_MAX_TOKENS];
	uint32_t page_tokens = kvp_page_tokens(table);
	struct kvp_pager *pager = table->seq->pager;
	struct gatherer gatherer = {
		.scan = { .pager = pager, .nr_ranges = 1, .visit = move_tokens },
		.move = { .to = *to, .errors = errors },
	};
	struct kvp_move *move = &gatherer.move;
	int err = 0;

	memset(to->data, 0, kvp_coded_page_bytes(&table->ledger->layer->layout, to->format));
	for (uint32_t i = 0; i < nr_picks; i++)
		by_slot[i] = (uint64_t)kvp_pick_slot(picks[i]) << 32 | i;
	kvp_sort(by_slot, spare, nr_picks);

	pthread_mutex_lock(&pager->lock);
	for (uint32_t i = 0; !err && i < nr_picks;) {
		uint32_t index = (by_slot[i] >> 32) / page_tokens;
		uint64_t first = (uint64_t)index * page_tokens;

		for (move->nr_tokens = 0; i < nr_picks && by_slot[i] >> 32 < first + page_tokens;
		     i++) {
			move->from_slots[move->nr_tokens] = (by_slot[i] >> 32) - first;
			move->to_slots[move->nr_tokens++] = (uint8_t)by_slot[i];
		}
		gatherer.scan.ranges[0] = (struct kvp_range){ table, index, index + 1 };
		err = kvp_scan_run(&gatherer.scan);
	}
	err = kvp_scan_complete(&gatherer.scan, err);
	pthread_mutex_unlock(&pager->lock);
	return err;
}

static struct kvp_rows rows_from(float *rows, uint32_t first, uint32_t dim)
{
	return (struct kvp_rows){ rows ? rows + (size_t)first * dim : NULL, dim, 0, KVP_FORMAT_F32,
				  false };
}

int kvp_gather_rows(struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks, void *page,
		    float *keys, float *values)
{
	const struct kvp_coded_page decoded = { .data = page, .format = KVP_FORMAT_F32 };
	const struct kvp_layout *layout = &table->ledger->layer->layout;

	for (uint32_t done = 0; done < nr_picks; done += layout->page_tokens) {
		struct kvp_page_io io = {
			.page = page,
			.format = KVP_FORMAT_F32,
			.nr_slots = kvp_min(nr_picks - done, layout->page_tokens),
			.keys = rows_from(keys, done, layout->key_dim),
			.values = rows_from(values, done, layout->value_dim),
		};
		int err = kvp_gather(table, picks + done, io.nr_slots, &decoded, NULL);

		if (err)
			return err;
		kvp_page_load(layout, &io);
	}
	return 0;
}
