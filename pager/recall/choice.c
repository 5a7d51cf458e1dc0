/* choice.c - choose archived pages by their summaries. */
#include "pager/recall/choice.h"

#include <math.h>

#include "kernels/bounds.h"
#include "kernels/kernel.h"
#include "pager/policy/parts.h"

/* Once a chunk's queries have left under this share of the pages, reading is the cheaper way. */
#define FEW_LEFT_SHARE 8
#define NR_PEAKS 8
/* Of the tolerance. With more, reads grow nearly as fast as the context, for no more needles. */
#define MAX_SHARES 8192
#define HEAT_SHIFT 3
#define HEAT_GAIN 30

static uint64_t tiles_in(const struct kvp_table *hot, uint64_t nr_pages)
{
	return nr_pages * (kvp_page_tokens(hot) / KVP_TILE_TOKENS);
}

/* A multiple of 16, so that each array is aligned. */
static uint64_t room_pages(const struct kvp_table *hot)
{
	return kvp_round_up(kvp_div_up(hot->nr_tokens, kvp_page_tokens(hot)), 16);
}

uint64_t kvp_choice_bytes(const struct kvp_attn *attn, const struct kvp_table *hot,
			  const struct kvp_attn_unit *unit)
{
	uint64_t page_bytes = (2 * attn->group + 2) * sizeof(float) +
			      tiles_in(hot, 1) * sizeof(uint16_t) + sizeof(uint8_t);

	return kvp_round_up(room_pages(hot) * page_bytes +
				    kvp_unit_rows(attn, unit) * sizeof(struct kvp_expectation),
			    64);
}

/* The list is made last, where the keys were. */
void kvp_choice_place(struct kvp_choice *choice, void *memory)
{
	uint64_t nr_pages = room_pages(choice->hot);

	choice->keys = memory;
	choice->pages = memory;
	choice->masses = (void *)(choice->keys + nr_pages);
	choice->energies = choice->masses + choice->attn->group * nr_pages;
	choice->masks = (void *)(choice->energies + choice->attn->group * nr_pages);
	choice->marks = (void *)(choice->masks + tiles_in(choice->hot, nr_pages));
	choice->expected = (void *)(choice->marks + nr_pages);
}

static void mask(uint16_t *masks, uint32_t position)
{
	masks[position / KVP_TILE_TOKENS] |= 1u << position % KVP_TILE_TOKENS;
}

static void make_masks(const struct kvp_choice *choice)
{
	const struct kvp_table *hot = choice->hot;
	uint32_t end = kvp_round_up(hot->nr_tokens, kvp_page_tokens(hot));

	memset(choice->masks, 0, end / KVP_TILE_TOKENS * sizeof(*choice->masks));
	for (uint32_t slot = 0; slot < hot->nr_slots; slot++)
		if (!(hot->ledger->positions[slot] & KVP_HOLE))
			mask(choice->masks, hot->ledger->positions[slot]);
	for (uint32_t position = hot->nr_tokens; position < end; position++)
		mask(choice->masks, position);
}

static bool is_all_masked(const struct kvp_choice *choice, uint32_t page)
{
	for (uint64_t i = tiles_in(choice->hot, page); i < tiles_in(choice->hot, page + 1); i++)
		if (choice->masks[i] != UINT16_MAX)
			return false;
	return true;
}

/* The pages that have summaries, and that every query sees whole. All others are read. */
static struct kvp_span judged_pages(const struct kvp_choice *choice)
{
	const struct kvp_attn_unit *unit = choice->unit;
	uint32_t page_tokens = kvp_page_tokens(choice->hot), first = 0;
	uint32_t end =
		kvp_min((unit->position + 1) / page_tokens, kvp_digest_of(choice->hot)->nr_pages);

	for (uint32_t query = 0; query < unit->nr_queries; query++)
		first = kvp_max(first, kvp_attn_first_visible(choice->attn, unit, query));
	return (struct kvp_span){ kvp_min(kvp_div_up(first, page_tokens), end), end };
}

/* The part of @span that folio @index covers. Returns its summaries, or NULL if it is empty. */
static const uint8_t *overlap(const struct kvp_choice *choice, uint32_t index, struct kvp_span span,
			      struct kvp_span *out)
{
	const struct kvp_digest *digest = kvp_digest_of(choice->hot);
	const struct kvp_layout *layout = &choice->attn->layout;
	struct kvp_folio *folio = digest->folios[index];

	if (index + 2 < digest->nr_folios)
		__builtin_prefetch(digest->folios[index + 2]);
	*out = (struct kvp_span){ kvp_max(span.first, folio->first_page),
				  kvp_min(span.end, kvp_folio_end(digest, index)) };
	if (out->first >= out->end)
		return NULL;
	return kvp_folio_summaries(folio, layout) +
	       (size_t)(out->first - folio->first_page) *
		       kvp_summary_bytes(choice->hot->seq->recall->summary, layout);
}

static const struct kvp_kernel *kernel_of(const struct kvp_choice *choice)
{
	return choice->hot->seq->pager->host_kernel;
}

/* Scaled for logits in base 2. */
static void load_row(const struct kvp_choice *choice, uint32_t query, uint32_t row, float *out)
{
	struct kvp_rows from = kvp_rows_at(choice->unit->queries, query, row);
	uint32_t dim = choice->attn->layout.key_dim;

	kernel_of(choice)->coding->convert(out, KVP_FORMAT_F32, from.data, from.format, dim);
	kvp_floats_scale(out, out, choice->attn->scale * KVP_LOG2_E, dim);
}

/* Leaves the pages' masses and energies for a block of one query's rows. The hot tokens weigh 1. */
KVP_WIDE_LOOPS static void estimate_rows(const struct kvp_choice *choice, struct kvp_span span,
					 uint32_t query, uint32_t first_row)
{
	const struct kvp_digest *digest = kvp_digest_of(choice->hot);
	const struct kvp_kernel *kernel = kernel_of(choice);
	const struct kvp_attn *attn = choice->attn;
	const struct kvp_scales *scales = NULL;
	struct kvp_sketch_query queries[KVP_SKETCH_ROWS];
	float rows[KVP_SKETCH_ROWS][KVP_LAYOUT_MAX_DIM];
	struct kvp_estimate estimate = {
		.layout = &attn->layout,
		.nr_rows = kvp_min(attn->group - first_row, KVP_SKETCH_ROWS),
		.queries = queries,
		.softcap = attn->softcap * KVP_LOG2_E,
		.pitch = room_pages(choice->hot),
	};

	for (uint32_t r = 0; r < estimate.nr_rows; r++) {
		load_row(choice, query, first_row + r, rows[r]);
		queries[r].reference =
			choice->hot_sums[(size_t)query * attn->group + first_row + r] * KVP_LOG2_E;
	}
	for (uint32_t i = 0; i < digest->nr_folios; i++) {
		struct kvp_channels channels;
		struct kvp_span part;

		estimate.sketches = overlap(choice, i, span, &part);
		if (!estimate.sketches)
			continue;
		if (scales != digest->folios[i]->scales) {
			scales = digest->folios[i]->scales;
			kvp_scales_widen(scales, &attn->layout, KVP_SCHEME_ROTATED,
					 kernel->coding->convert, &channels);
			for (uint32_t r = 0; r < estimate.nr_rows; r++)
				kvp_sketch_prepare(kernel->coding, &attn->layout, &channels,
						   rows[r], &queries[r]);
		}
		kernel->coding->convert(channels.key_offset, KVP_FORMAT_F32,
					digest->folios[i]->centre, KVP_FORMAT_F16,
					attn->layout.key_dim);
		for (uint32_t r = 0; r < estimate.nr_rows; r++)
			queries[r].base =
				kvp_floats_dot(rows[r], channels.key_offset, attn->layout.key_dim);
		estimate.masks = choice->masks + tiles_in(choice->hot, part.first);
		estimate.nr_pages = part.end - part.first;
		estimate.masses = choice->masses + first_row * estimate.pitch + part.first;
		estimate.energies = choice->energies + first_row * estimate.pitch + part.first;
		kernel->estimate(&estimate);
	}
}

static void estimate_query(const struct kvp_choice *choice, struct kvp_span span, uint32_t query)
{
	for (uint32_t row = 0; row < choice->attn->group; row += KVP_SKETCH_ROWS)
		estimate_rows(choice, span, query, row);
}

/*
 * A row's softmax sum. A false peak would make every other page look small, a needle's too. So
 * no page counts for more than the hot tokens do, or than the last of the heaviest few.
 */
static float cautious_total(const float *masses, size_t nr_pages)
{
	float peaks[NR_PEAKS] = { 0 }, total = 1; /* rising */

	for (size_t page = 0; page < nr_pages; page++) {
		size_t i = 1;

		total += masses[page] > peaks[0] ? peaks[0] : masses[page];
		if (masses[page] <= peaks[0])
			continue;
		for (; i < NR_PEAKS && peaks[i] < masses[page]; i++)
			peaks[i - 1] = peaks[i];
		peaks[i - 1] = masses[page];
	}
	for (size_t i = 0; i < NR_PEAKS; i++)
		total += fminf(peaks[i], fmaxf(peaks[0], 1));
	return total;
}

/*
 * The errors of leaving tokens out add as squares: within a page, across query heads and across
 * pages. Each page gets an even share of the tolerance. Heads that leave theirs unused do not
 * skip more for it, since bytes are better spent by one threshold for all.
 */
KVP_WIDE_LOOPS static void mark_by_sketches(const struct kvp_choice *choice, struct kvp_span span,
					    uint32_t query)
{
	const size_t pitch = room_pages(choice->hot), nr_pages = span.end - span.first;
	const float tolerance = (float)(choice->hot->seq->policy->spec.tolerance /
					sqrt((double)kvp_min(nr_pages, MAX_SHARES)));
	uint8_t *restrict marks = choice->marks + span.first;
	float *restrict squares = (float *)choice->keys;

	estimate_query(choice, span, query);
	memset(squares, 0, nr_pages * sizeof(*squares));
	for (size_t row = 0; row < choice->attn->group; row++) {
		const float *restrict energies = choice->energies + row * pitch + span.first;
		float limit = tolerance *
			      cautious_total(choice->masses + row * pitch + span.first, nr_pages);
		/* Both bounds keep the products finite, and away from the slow denormals. */
		float per_energy = 1 / kvp_float_clamp(limit * limit, 1e-30f, 1e30f);
		float least = 1e-20f / fminf(per_energy, 1e10f);

		for (size_t i = 0; i < nr_pages; i++)
			squares[i] += (energies[i] > least ? energies[i] : 0) * per_energy;
	}
	for (size_t i = 0; i < nr_pages; i++)
		marks[i] |= squares[i] > 1;
}

/* Once the marks are final. The masses at hand are the last query's. */
KVP_WIDE_LOOPS static void note_expectations(const struct kvp_choice *choice, struct kvp_span span)
{
	const size_t pitch = room_pages(choice->hot), nr_pages = span.end - span.first;
	const size_t group = choice->attn->group;
	const uint8_t *restrict marks = choice->marks + span.first;
	float *restrict is_chosen = (float *)choice->keys, *restrict is_skipped = is_chosen + pitch;

	for (size_t i = 0; i < nr_pages; i++) {
		is_chosen[i] = marks[i];
		is_skipped[i] = 1 - is_chosen[i];
	}
	for (uint32_t query = choice->unit->nr_queries; query--;) {
		if (query + 1 < choice->unit->nr_queries)
			estimate_query(choice, span, query);
		for (size_t row = 0; row < group; row++) {
			const float *masses = choice->masses + row * pitch + span.first;

			choice->expected[query * group + row] = (struct kvp_expectation){
				kvp_floats_dot(masses, is_chosen, nr_pages),
				kvp_floats_dot(masses, is_skipped, nr_pages),
			};
		}
	}
}

/* Quest takes the best pages, as many as its budget allows. */
static void mark_by_bounds(struct kvp_choice *choice, struct kvp_span span, uint32_t query)
{
	const struct kvp_digest *digest = kvp_digest_of(choice->hot);
	const struct kvp_attn *attn = choice->attn;
	uint32_t nr_wanted =
		kvp_div_up(choice->hot->seq->policy->spec.budget, attn->layout.page_tokens);
	uint32_t nr_pages = span.end - span.first;
	float *scores = choice->masses, row[KVP_LAYOUT_MAX_DIM];
	uint64_t least_key;

	for (uint32_t page = span.first; page < span.end; page++)
		scores[page] = -INFINITY;
	for (uint32_t r = 0; r < attn->group; r++) {
		load_row(choice, query, r, row);
		for (uint32_t i = 0; i < digest->nr_folios; i++) {
			struct kvp_span part;
			const void *bounds = overlap(choice, i, span, &part);

			if (bounds)
				kvp_bounds_score(kernel_of(choice)->coding->convert, &attn->layout,
						 bounds, part.end - part.first, row,
						 scores + part.first);
		}
	}
	for (uint32_t page = span.first; page < span.end; page++)
		choice->keys[page - span.first] = kvp_rank_key(scores[page], page);
	least_key = kvp_select(choice->keys, nr_pages, kvp_excess(nr_pages, nr_wanted));
	for (uint32_t page = span.first; page < span.end; page++)
		choice->marks[page] |= kvp_rank_key(scores[page], page) >= least_key;
}

KVP_WIDE_LOOPS static bool leaves_few(const struct kvp_choice *choice, struct kvp_span span)
{
	uint32_t nr_left = 0;

	for (size_t page = span.first; page < span.end; page++)
		nr_left += !choice->marks[page];
	return nr_left <= (span.end - span.first) / FEW_LEFT_SHARE;
}

/* Estimates are measured against the hot tokens. */
static bool sees_hot_tokens(const struct kvp_choice *choice)
{
	for (size_t row = 0; row < kvp_unit_rows(choice->attn, choice->unit); row++)
		if (choice->hot_sums[row] == -INFINITY)
			return false;
	return true;
}

static void mark_pages(struct kvp_choice *choice)
{
	const struct kvp_seq *seq = choice->hot->seq;
	struct kvp_span span = judged_pages(choice);

	memset(choice->marks, 1, room_pages(choice->hot));
	memset(choice->expected, 0,
	       kvp_unit_rows(choice->attn, choice->unit) * sizeof(*choice->expected));
	if (span.first == span.end || choice->layer < seq->policy->spec.dense ||
	    (seq->recall->summary == KVP_SUMMARY_SKETCH && !sees_hot_tokens(choice)))
		return;
	memset(choice->marks + span.first, 0, span.end - span.first);
	for (uint32_t query = 0; query < choice->unit->nr_queries; query++) {
		if (query && leaves_few(choice, span)) {
			memset(choice->marks, 1, span.end);
			return;
		}
		if (seq->recall->summary == KVP_SUMMARY_SKETCH)
			mark_by_sketches(choice, span, query);
		else
			mark_by_bounds(choice, span, query);
	}
	if (seq->recall->summary == KVP_SUMMARY_SKETCH)
		note_expectations(choice, span);
	choice->may_stand_in = span.end == kvp_digest_of(choice->hot)->nr_pages &&
			       !(choice->unit->first_visible && span.first);
}

KVP_WIDE_LOOPS static void warm(uint8_t *restrict heat, const uint8_t *restrict marks,
				size_t nr_pages)
{
	for (size_t i = 0; i < nr_pages; i++) {
		uint8_t cooled = heat[i] - (heat[i] >> HEAT_SHIFT);

		heat[i] = marks[i] ? (cooled + HEAT_GAIN) | KVP_HEAT_CHOSEN :
				     (cooled - (cooled > 0)) & ~KVP_HEAT_CHOSEN;
	}
}

void kvp_choose_pages(struct kvp_choice *choice)
{
	const struct kvp_attn_unit *unit = choice->unit;
	const struct kvp_digest *digest = kvp_digest_of(choice->hot);

	make_masks(choice);
	mark_pages(choice);
	memset(choice->marks, 0, unit->first_page);
	memset(choice->marks + unit->end_page, 0, room_pages(choice->hot) - unit->end_page);
	for (uint32_t page = unit->first_page; page < unit->end_page; page++) {
		if (choice->marks[page] && is_all_masked(choice, page))
			choice->marks[page] = 0;
		else if (choice->marks[page])
			choice->pages[choice->nr_pages++] = page;
	}
	warm(digest->heat, choice->marks, digest->nr_pages);
}
