/* table.c - a problem's pages, and the tokens that they stand for. */
#include <math.h>

#include "kernels/floats.h"
#include "tests/backend/problem.h"
#include "tests/support/reference.h"

#define FRAME_ALIGN_BYTES 128

/* Takes @data. In host memory it is the frame, so that a sanitizer sees its end. */
static void place_page(struct problem *p, uint32_t page, void *data, uint8_t format)
{
	struct table *table = &p->table;
	struct kvp_page_ref *ref = &table->refs[page];
	size_t pair = 2 * table->frame_bytes * (table->nr_pages - 1 - page), offset = pair;
	char *at = table->frames.at, *host = table->frames.host;

	table->stale[page] = true;
	ref->format = format;
	if (target.backend->host_memory) {
		free(ref->data);
		ref->data = data;
		return;
	}
	if (ref->data == at + pair)
		offset += table->frame_bytes;
	memset(host + pair, POISON, 2 * table->frame_bytes);
	memcpy(host + offset, data, kvp_coded_page_bytes(&p->attn->layout, format));
	ref->data = at + offset;
	free(data);
}

/* Slots past the last token hold NaN, as they may after a truncation. */
void table_store(struct problem *p, uint32_t page)
{
	const struct kvp_layout *layout = &p->attn->layout;
	size_t first = (size_t)page * layout->page_tokens;
	float nans[KVP_LAYOUT_MAX_DIM];
	struct kvp_page_io io = {
		.page = page_make(layout, p->spec.format, NULL).data,
		.format = p->spec.format,
		.nr_slots = kvp_min(layout->page_tokens, p->spec.nr_slots - first),
		.keys = { p->table.keys + first * layout->key_dim, layout->key_dim, 0,
			  KVP_FORMAT_F32, false },
		.values = { p->table.values + first * layout->value_dim, layout->value_dim, 0,
			    KVP_FORMAT_F32, false },
	};

	kvp_page_store(layout, &io);
	p->table.refs[page].position = first;
	p->table.refs[page].nr_tokens = io.nr_slots;
	memset(nans, POISON, sizeof(nans));
	io.first_slot = io.nr_slots;
	io.nr_slots = layout->page_tokens - io.nr_slots;
	io.keys = io.values = (struct kvp_rows){ nans, 0, 0, KVP_FORMAT_F32, false };
	kvp_page_store(layout, &io);
	place_page(p, page, io.page, io.format);
}

static void renew_plain(struct problem *p, uint32_t page, uint64_t *state)
{
	const struct kvp_layout *layout = &p->attn->layout;
	size_t size = layout->page_tokens, first = page * size;

	reference_fill(p->table.keys + first * layout->key_dim, size * layout->key_dim,
		       kvp_random(state), 1.5f * p->spec.key_gain, p->spec.format);
	reference_fill(p->table.values + first * layout->value_dim, size * layout->value_dim,
		       kvp_random(state), 1.5f * p->spec.value_gain, p->spec.format);
	for (size_t slot = first; slot < first + size; slot++)
		p->table.positions[slot] = slot;
	table_store(p, page);
}

/* Holes and the slots past the end hold NaN or infinity. */
static struct tokens draw_tokens(struct problem *p, uint32_t page, uint64_t *state)
{
	const struct kvp_layout layout = p->attn->layout;
	struct table *table = &p->table;
	uint32_t size = layout.page_tokens, hole_eighths = PICK(state, 0, 0, 0, 1, 4, 8);
	uint32_t count = PICK(state, size, size, size, kvp_random_below(state, size));
	uint32_t position = kvp_random_below(state, 400);
	uint32_t shift = PICK(state, 0, 0, 70, 5000, (1u << 30) - 1);
	struct tokens tokens = tokens_make(layout);

	table->refs[page].position = UINT32_MAX;
	table->refs[page].nr_tokens = count;
	table->extras[page].nr_holes = 0;
	for (uint32_t slot = 0; slot < size; slot++) {
		bool hole = slot >= count || kvp_random_below(state, 8) < hole_eighths;
		uint32_t source = kvp_random_below(state, size);
		float factor = !hole	? 0.5f + (float)kvp_random_unit(state) :
			       slot % 2 ? NAN :
					  INFINITY;

		kvp_floats_scale(tokens.keys + slot * layout.key_dim,
				 table->sample.keys + source * layout.key_dim, factor,
				 layout.key_dim);
		kvp_floats_scale(tokens.values + slot * layout.value_dim,
				 table->sample.values + source * layout.value_dim, factor,
				 layout.value_dim);
		table->positions[page * size + slot] =
			slot < count ? position | hole * KVP_HOLE : 0;
		table->shifts[page * size + slot] = slot < count ? shift : UINT32_MAX;
		table->extras[page].nr_holes += hole && slot < count;
		position += 1 + kvp_random_below(state, 3);
		shift = kvp_excess(shift, kvp_random_below(state, 6));
	}
	return tokens;
}

static void note_decoded(struct problem *p, uint32_t page, struct kvp_coded_page coded)
{
	const struct kvp_layout layout = p->attn->layout;
	struct tokens decoded = tokens_decode(move_on_cpu, layout, coded);
	size_t size = layout.page_tokens, first = page * size;

	for (size_t slot = 0; p->attn->rope && slot < p->table.refs[page].nr_tokens; slot++)
		kvp_rope_shift(p->attn->rope, decoded.keys + slot * layout.key_dim,
			       p->table.shifts[first + slot]);
	memcpy(p->table.keys + first * layout.key_dim, decoded.keys,
	       size * layout.key_dim * sizeof(float));
	memcpy(p->table.values + first * layout.value_dim, decoded.values,
	       size * layout.value_dim * sizeof(float));
	tokens_free(&decoded);
}

/* A mixture has runs of one format, and a table of one quantized format has two sets of scales. */
static void renew_edited(struct problem *p, uint32_t page, uint64_t *state)
{
	struct table *table = &p->table;
	struct tokens tokens = draw_tokens(p, page, state);
	uint8_t format = p->spec.format;
	struct kvp_scales *scales = table->scales[PICK(state, 0, 0, 0, 1)];
	struct kvp_coded_page coded;

	if (!format) {
		format = page && kvp_random_below(state, 2) ? table->refs[page - 1].format :
							      random_format(state);
		scales = table->scales[kvp_format_scheme(format)];
	}
	coded = tokens_encode(move_on_cpu, &tokens, format, scales, NULL);
	table->extras[page].scales = coded.scales ? scales : NULL;
	note_decoded(p, page, coded);
	place_page(p, page, coded.data, format);
	tokens_free(&tokens);
}

void table_renew(struct problem *p, uint32_t page, uint64_t *state)
{
	if (p->spec.edited)
		renew_edited(p, page, state);
	else
		renew_plain(p, page, state);
}

static void fit_scales(struct problem *p, uint64_t *state)
{
	struct table *table = &p->table;
	enum kvp_scheme scheme = kvp_format_scheme(p->spec.format);
	struct tokens other;

	table->sample = tokens_random(p->attn->layout, state);
	if (!p->spec.format) {
		for (scheme = 0; scheme < NR_SCHEMES; scheme++)
			table->scales[scheme] = tokens_fit(&table->sample, scheme, NULL);
		return;
	}
	other = tokens_random(p->attn->layout, state);
	table->scales[0] = tokens_fit(&table->sample, scheme, NULL);
	table->scales[1] = tokens_fit(&other, scheme, NULL);
	tokens_free(&other);
}

static size_t largest_page_bytes(const struct kvp_layout *layout)
{
	size_t bytes = 0;

	for (int i = 0; i <= UINT8_MAX; i++)
		if (kvp_format_type(i) && kvp_format_scheme(i) < NR_SCHEMES)
			bytes = kvp_max(bytes, kvp_coded_page_bytes(layout, i));
	return bytes;
}

void table_init(struct problem *p, uint64_t *state)
{
	const struct kvp_layout *layout = &p->attn->layout;
	struct table *table = &p->table;
	size_t nr_pages = p->unit.end_page, nr_slots = nr_pages * layout->page_tokens;

	table->nr_pages = nr_pages;
	table->refs = test_alloc(nr_pages - 1, sizeof(*table->refs));
	table->extras = test_alloc(nr_pages - 1, sizeof(*table->extras));
	table->stale = test_alloc(nr_pages, sizeof(*table->stale));
	table->positions = test_alloc(nr_slots - 1, sizeof(*table->positions));
	table->shifts = test_alloc(nr_slots - 1, sizeof(*table->shifts));
	table->keys = test_alloc(nr_slots * layout->key_dim, sizeof(float));
	table->values = test_alloc(nr_slots * layout->value_dim, sizeof(float));
	if (!target.backend->host_memory) {
		table->frame_bytes =
			kvp_round_up(p->spec.format ? kvp_coded_page_bytes(layout, p->spec.format) :
						      largest_page_bytes(layout),
				     FRAME_ALIGN_BYTES);
		table->frames = buffer_make(IN_FRAMES, 2 * nr_pages * table->frame_bytes);
	}
	if (p->spec.edited)
		fit_scales(p, state);
	for (uint32_t page = 0; page < nr_pages; page++)
		table_renew(p, page, state);
}

void table_destroy(struct problem *p)
{
	struct table *table = &p->table;
	void *blocks[] = { table->refs,	  table->extras, table->stale, table->positions,
			   table->shifts, table->keys,	 table->values };

	target_forget(table->copy);
	for (uint32_t page = 0; target.backend->host_memory && page < table->nr_pages; page++)
		free(table->refs[page].data);
	for (int i = 0; i < NR_SCHEMES; i++)
		scales_free(table->scales[i]);
	tokens_free(&table->sample);
	buffer_free(&table->frames);
	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		free(blocks[i]);
}
