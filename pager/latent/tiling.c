/* tiling.c - attend to keys and values that exist only a tile at a time. */
#include "pager/latent/tiling.h"

#include "kernels/kernel.h"

/* Units whose pages of a tile exist together. Sharing values multiplies them by the heads. */
#define GROUP_UNITS 16
#define BATCH_PAGES 128

struct run {
	struct kvp_tiling *tiling;
	struct kvp_backend *backend;
	struct kvp_attn_unit unit; /* the first; the others differ in their arrays */
	uint32_t first; /* the positions that it sees */
	uint32_t end;
	uint32_t nr_units;
	uint32_t group_units;
	uint32_t tile_pages;
	uint64_t state_bytes; /* of a unit */
	uint64_t page_bytes;
	char *pages; /* [group_units][tile_pages] */
	void *copies[GROUP_UNITS]; /* a device's, of the tables that name those pages */
};

static uint64_t page_room(const struct kvp_layout *layout)
{
	return kvp_round_up(kvp_page_bytes(layout, KVP_FORMAT_F32), 256);
}

uint64_t kvp_tiling_least_scratch(const struct kvp_layout *layout, uint32_t nr_rows)
{
	return page_room(layout) +
	       (uint64_t)nr_rows * (layout->value_pitch + KVP_STATE_EXTRA) * sizeof(float);
}

static uint32_t count_units(const struct kvp_tiling *tiling)
{
	return tiling->nr_heads * kvp_max(tiling->nr_slices, 1);
}

/* Half at most, as for any round. */
static uint64_t scratch_limit(const struct kvp_tiling *tiling)
{
	return tiling->batch->pager->plan.scratch_bytes / 2;
}

static uint32_t end_seen(const struct kvp_tiling *tiling, const struct kvp_attn_unit *unit)
{
	return kvp_min(unit->position + unit->nr_queries, tiling->feed.end);
}

static void set_pages(const struct kvp_tiling *tiling, struct kvp_attn_unit *unit)
{
	const uint32_t first = kvp_unit_first_seen(&tiling->attn, unit);
	const uint32_t end = end_seen(tiling, unit);

	unit->end_page = kvp_div_up(end, tiling->attn.layout.page_tokens);
	unit->first_page = first < end ? first / tiling->attn.layout.page_tokens : unit->end_page;
	/* Lanes let the host's threads share a unit, but a tile is too short for that. */
	unit->nr_lanes = tiling->batch->pager->backend->ops->lanes(&tiling->attn, unit, 1);
}

uint32_t kvp_tiling_plan(const struct kvp_tiling *tiling, struct kvp_attn_unit *whole)
{
	const struct kvp_backend_ops *ops = tiling->batch->pager->backend->ops;
	struct kvp_attn_unit part;

	whole->format = whole->type = KVP_FORMAT_F32;
	whole->end_slot = 0;
	set_pages(tiling, whole);
	part = *whole;
	while (part.nr_queries > 1 && count_units(tiling) * ops->state_bytes(&tiling->attn, &part) >
					      scratch_limit(tiling) / 2) {
		part = kvp_unit_part(&part, part.nr_queries / 2, part.nr_queries);
		set_pages(tiling, &part);
	}
	return part.nr_queries;
}

struct kvp_attn_unit kvp_unit_part(const struct kvp_attn_unit *whole, uint32_t first,
				   uint32_t nr_queries)
{
	struct kvp_attn_unit part = *whole;

	kvp_unit_skip(&part, first, 0);
	part.nr_queries = kvp_min(nr_queries, part.nr_queries);
	return part;
}

static struct kvp_attn_unit unit_at(const struct run *run, uint32_t index)
{
	const struct kvp_tiling *tiling = run->tiling;
	const uint32_t nr_slices = kvp_max(tiling->nr_slices, 1), slice = index % nr_slices;
	struct kvp_attn_unit unit = run->unit;

	kvp_unit_skip(&unit, 0, (size_t)(index / nr_slices) * tiling->attn.group);
	unit.state = (void *)((char *)unit.state + index * run->state_bytes);
	if (slice) {
		unit.output.data =
			(float *)unit.output.data + (size_t)slice * tiling->attn.layout.value_dim;
		unit.log_sum_exp = NULL;
	}
	return unit;
}

/* Some tokens from the start of a page on. Only a run's first tile may lack the first few. */
struct tile {
	uint32_t first_page;
	uint32_t nr_pages;
	uint32_t first; /* the positions that the maker has given */
	uint32_t end;
};

static void *page_at(const struct run *run, uint32_t place, uint32_t page)
{
	return run->pages + ((size_t)place * run->tile_pages + page) * run->page_bytes;
}

static struct kvp_page_io page_io(const struct run *run, const struct tile *tile, uint32_t index,
				  uint32_t page)
{
	const struct kvp_tiling *tiling = run->tiling;
	const uint32_t page_tokens = tiling->attn.layout.page_tokens;
	const uint32_t start = (tile->first_page + page) * page_tokens;
	const uint32_t first = kvp_max(start, tile->first), row = first - tile->first;
	const uint32_t nr_slices = tiling->nr_slices;

	return (struct kvp_page_io){
		.page = page_at(run, index % run->group_units, page),
		.format = KVP_FORMAT_F32,
		.first_slot = first - start,
		.nr_slots = kvp_min(start + page_tokens, tile->end) - first,
		.keys = kvp_rows_at(tiling->keys, row, nr_slices ? index / nr_slices : index),
		.values = kvp_rows_at(tiling->values, row, nr_slices ? index % nr_slices : index),
	};
}

static int store_group(struct run *run, const struct tile *tile, uint32_t first_unit,
		       uint32_t nr_units)
{
	const uint32_t nr_pages = nr_units * tile->nr_pages;
	struct kvp_page_io ios[BATCH_PAGES];
	int err = 0;

	for (uint32_t done = 0; !err && done < nr_pages; done += BATCH_PAGES) {
		const uint32_t nr_ios = kvp_min(nr_pages - done, BATCH_PAGES);

		for (uint32_t i = 0; i < nr_ios; i++)
			ios[i] = page_io(run, tile, first_unit + (done + i) / tile->nr_pages,
					 (done + i) % tile->nr_pages);
		err = run->backend->ops->store(run->backend, &run->tiling->order,
					       &run->tiling->attn.layout, ios, nr_ios);
	}
	return err;
}

static int accumulate_group(struct run *run, const struct tile *tile, uint32_t first_unit,
			    uint32_t nr_units)
{
	struct kvp_tiling *tiling = run->tiling;
	const uint32_t page_tokens = tiling->attn.layout.page_tokens;
	const struct kvp_span span = { tile->first_page, tile->first_page + tile->nr_pages };
	struct kvp_page_ref refs[GROUP_UNITS][KVP_MAX_TILE_PAGES];
	struct kvp_attn_unit units[GROUP_UNITS];
	struct kvp_attn_piece pieces[GROUP_UNITS];
	struct kvp_refresh refreshes[GROUP_UNITS];

	for (uint32_t i = 0; i < nr_units; i++) {
		for (uint32_t page = 0; page < tile->nr_pages; page++) {
			const uint32_t start = (tile->first_page + page) * page_tokens;

			refs[i][page] = (struct kvp_page_ref){ page_at(run, i, page), start,
							       kvp_min(kvp_excess(tile->end, start),
								       page_tokens),
							       KVP_FORMAT_F32, 0 };
		}
		units[i] = unit_at(run, first_unit + i);
		pieces[i] = (struct kvp_attn_piece){ &units[i], refs[i], tile->first_page,
						     .nr_pages = tile->nr_pages };
		refreshes[i] =
			(struct kvp_refresh){ &run->copies[i], run->unit.end_page, 1, { span } };
	}
	return run->backend->ops->accumulate(
		run->backend, &tiling->order, &tiling->attn, &tiling->batch->executor, pieces,
		run->backend->host_memory ? NULL : refreshes, nr_units);
}

static int attend_tile(struct run *run, uint32_t first_page)
{
	const uint32_t page_tokens = run->tiling->attn.layout.page_tokens;
	const uint32_t nr_pages = kvp_min(run->unit.end_page - first_page, run->tile_pages);
	const struct tile tile = { first_page, nr_pages,
				   kvp_max(first_page * page_tokens, run->first),
				   kvp_min((first_page + nr_pages) * page_tokens, run->end) };
	int err = run->tiling->ops->make(run->tiling, tile.first, tile.end - tile.first);

	for (uint32_t done = 0; !err && done < run->nr_units; done += run->group_units) {
		const uint32_t nr_units = kvp_min(run->nr_units - done, run->group_units);

		err = store_group(run, &tile, done, nr_units);
		if (!err)
			err = accumulate_group(run, &tile, done, nr_units);
	}
	return err;
}

static int attend_tiles(struct run *run)
{
	struct kvp_tiling *tiling = run->tiling;
	struct kvp_attn_unit units[GROUP_UNITS];
	int err = 0;

	for (uint32_t page = run->unit.first_page; !err && page < run->unit.end_page;
	     page += run->tile_pages)
		err = attend_tile(run, page);
	for (uint32_t done = 0; !err && done < run->nr_units; done += GROUP_UNITS) {
		const uint32_t nr_units = kvp_min(run->nr_units - done, GROUP_UNITS);

		for (uint32_t i = 0; i < nr_units; i++)
			units[i] = unit_at(run, done + i);
		err = run->backend->ops->finish(run->backend, &tiling->order, &tiling->attn,
						&tiling->batch->executor, units, nr_units);
	}
	return err;
}

static void carve(struct run *run, struct kvp_carving *own, struct kvp_carving *hosts)
{
	struct kvp_tiling *tiling = run->tiling;

	run->unit.state = kvp_carve(own, run->nr_units * run->state_bytes);
	run->pages = kvp_carve(own, run->page_bytes * run->group_units * run->tile_pages);
	kvp_feed_carve(&tiling->feed, own, run->tile_pages);
	tiling->ops->carve(tiling,
			   tiling->makes_on_host && !run->backend->host_memory ? hosts : own,
			   run->tile_pages * tiling->attn.layout.page_tokens);
}

/* Takes the largest tiles that fit, and says how much room they need. */
static void fit_tiles(struct run *run, struct kvp_carving *own, struct kvp_carving *hosts)
{
	run->group_units = kvp_min(run->nr_units, GROUP_UNITS);
	run->tile_pages = kvp_clamp(kvp_unit_pages(&run->unit), 1,
				    kvp_most_tile_pages(run->tiling->batch->model));
	for (;;) {
		*own = *hosts = (struct kvp_carving){ 0 };
		carve(run, own, hosts);
		if (own->len_bytes + hosts->len_bytes <= scratch_limit(run->tiling))
			return;
		if (run->tile_pages > 1)
			run->tile_pages /= 2;
		else if (run->group_units > 1)
			run->group_units /= 2;
		else
			return;
	}
}

static int run_in_scratch(struct run *run, void *own, void *hosts)
{
	struct kvp_pager *pager = run->tiling->batch->pager;
	int err;

	carve(run, &(struct kvp_carving){ own, 0 }, &(struct kvp_carving){ hosts, 0 });
	run->tiling->feed.fetched_end = 0;
	pthread_mutex_unlock(&pager->lock);
	err = attend_tiles(run);
	pthread_mutex_lock(&pager->lock);
	kvp_feed_close(&run->tiling->feed);
	for (uint32_t i = 0; i < GROUP_UNITS; i++)
		if (run->copies[i])
			run->backend->ops->forget(run->backend, run->copies[i]);
	return err;
}

int kvp_tiling_run(struct kvp_tiling *tiling, const struct kvp_attn_unit *part)
{
	struct kvp_pager *pager = tiling->batch->pager;
	struct run run = { .tiling = tiling,
			   .backend = pager->backend,
			   .unit = *part,
			   .first = kvp_unit_first_seen(&tiling->attn, part),
			   .end = end_seen(tiling, part),
			   .nr_units = count_units(tiling),
			   .page_bytes = page_room(&tiling->attn.layout) };
	struct kvp_scratch state, rows = { 0 };
	struct kvp_carving own, hosts;
	int err;

	set_pages(tiling, &run.unit);
	run.state_bytes = pager->backend->ops->state_bytes(&tiling->attn, &run.unit);
	fit_tiles(&run, &own, &hosts);
	err = hosts.len_bytes ? kvp_scratch_get(pager, hosts.len_bytes, &rows) : 0;
	if (!err)
		err = kvp_state_get(pager, &tiling->order, own.len_bytes, &state);
	if (!err) {
		err = run_in_scratch(&run, state.data, rows.data);
		kvp_state_put(pager, &tiling->order, &state);
	}
	if (rows.data)
		kvp_scratch_put(pager, &rows);
	return err;
}
