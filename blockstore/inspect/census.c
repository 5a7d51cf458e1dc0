/*
 * census.c - put records together into blocks, and count those by namespace.
 *
 * Only sorting brings a key's records together. If they are too many to hold, the
 * directories are read several times, each time for a share of the keys.
 */
#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "blockstore/index.h"
#include "blockstore/inspect/survey.h"

#define PASS_BYTES (96 * MIB)

struct piece {
	struct kvp_key key;
	struct kvp_space_id space;
	uint64_t sequence;
	uint32_t value_bytes, start_bytes, len_bytes, offset_bytes;
	struct kvp_record_place place;
};

struct tally {
	struct kvp_index_node node;
	struct tally *older;
	struct kvp_space_usage usage;
};

struct census {
	struct kvp_survey *survey;
	uint64_t pass, nr_passes;
	struct piece *pieces;
	size_t nr_pieces, capacity;
	struct kvp_index tallies;
	struct tally *newest;
};

static int out_of_memory(void)
{
	return kvp_fail(-ENOMEM, "the system refused memory for counting blocks");
}

static int collect(void *context, const struct kvp_image_region *region, uint32_t number,
		   const struct kvp_disk_record *record)
{
	struct census *census = context;

	if (kvp_disk_salt(&record->key, 0) % census->nr_passes != census->pass)
		return 0;
	if (census->nr_pieces == census->capacity) {
		size_t capacity = census->capacity + census->capacity / 8 + 1024;
		struct piece *pieces = reallocarray(census->pieces, capacity, sizeof(*pieces));

		if (!pieces)
			return out_of_memory();
		census->pieces = pieces;
		census->capacity = capacity;
	}
	census->pieces[census->nr_pieces++] = (struct piece){
		record->key,	      record->space,
		record->sequence,     record->value_bytes,
		record->start_bytes,  record->len_bytes,
		record->offset_bytes, kvp_record_place(region, number),
	};
	return 0;
}

static int collect_all(struct census *census)
{
	struct kvp_image *image = census->survey->image;
	struct kvp_image_walk walk = { .visit = collect, .context = census };
	struct kvp_image_region region;
	int err = 0;

	census->nr_pieces = 0;
	for (uint32_t i = 0; !err && i < image->nr_regions; i++) {
		kvp_image_read_states(image, i, &region);
		err = kvp_image_walk(image, &region, &walk);
		if (!err && !census->pass && walk.nr_lost)
			kvp_survey_report(census->survey,
					  &(struct kvp_damage){ KVP_DAMAGE_DIRECTORY,
								walk.bad_offset, i,
								.nr_records = walk.nr_lost });
	}
	return err;
}

static int compare(uint64_t a, uint64_t b)
{
	return (a > b) - (a < b);
}

/* A key's latest value comes first, from its start. */
static int by_key(const void *left, const void *right)
{
	const struct piece *a = left, *b = right;
	int order = memcmp(&a->key, &b->key, sizeof(a->key));

	if (!order)
		order = compare(b->sequence, a->sequence);
	return order ? order : compare(a->start_bytes, b->start_bytes);
}

static struct tally *tally_of(struct census *census, const struct kvp_space_id *id)
{
	struct kvp_index *index = &census->tallies;
	struct kvp_index_node *node;
	struct kvp_key key = { 0 };
	struct tally *tally;

	memcpy(key.bytes, id->digest, sizeof(id->digest));
	memcpy(key.bytes + sizeof(id->digest), id->tenant, sizeof(id->tenant));
	node = kvp_index_find(index, &key);
	if (node)
		return container_of(node, struct tally, node);
	if (kvp_index_resize(index, kvp_index_ideal_buckets(index, index->nr_entries + 1)))
		return NULL;
	tally = malloc(sizeof(*tally));
	if (!tally)
		return NULL;
	*tally = (struct tally){ .node.key = key, .older = census->newest, .usage.id = *id };
	kvp_index_add(index, &tally->node);
	return census->newest = tally;
}

static int count_block(struct census *census, const struct piece *piece)
{
	struct tally *tally = tally_of(census, &piece->space);

	if (!tally)
		return out_of_memory();
	tally->usage.nr_blocks++;
	tally->usage.value_bytes += piece->value_bytes;
	census->survey->nr_blocks++;
	census->survey->value_bytes += piece->value_bytes;
	return 0;
}

static int condemn(struct kvp_survey *survey, const struct piece *first, const struct piece *end,
		   const struct piece *bad)
{
	const struct piece *shown = bad ? bad : first;
	struct kvp_damage damage = {
		.kind = bad ? KVP_DAMAGE_PAYLOAD : KVP_DAMAGE_INCOMPLETE,
		.offset_bytes = kvp_disk_region_offset(&survey->image->root, shown->place.region) +
				shown->offset_bytes,
		.region = shown->place.region,
		.key = first->key,
		.space = first->space,
		.value_bytes = first->value_bytes,
	};
	int err = 0;

	survey->nr_damaged_blocks++;
	kvp_survey_report(survey, &damage);
	for (const struct piece *piece = first; !err && piece < end; piece++)
		err = kvp_survey_mark(survey, piece->place, KVP_MARK_DAMAGED);
	return err;
}

/* All the records of one key. An earlier value never counts, whatever became of the latest. */
static int resolve(struct census *census, const struct piece *first, const struct piece *end)
{
	const struct piece *bad = NULL;
	uint32_t covered_bytes = 0;
	int err = 0;

	for (const struct piece *piece = first; !err && piece < end; piece++) {
		if (piece->sequence != first->sequence ||
		    piece->value_bytes != first->value_bytes ||
		    piece->start_bytes < covered_bytes) {
			census->survey->nr_superseded++;
			err = kvp_survey_mark(census->survey, piece->place, KVP_MARK_SUPERSEDED);
			continue;
		}
		if (piece->start_bytes == covered_bytes)
			covered_bytes += piece->len_bytes;
		if (!bad && kvp_survey_marks(census->survey, piece->place) & KVP_MARK_DAMAGED)
			bad = piece;
	}
	if (err)
		return err;
	if (bad || covered_bytes < first->value_bytes)
		return condemn(census->survey, first, end, bad);
	return count_block(census, first);
}

static int run_pass(struct census *census)
{
	int err = collect_all(census);

	if (err || !census->nr_pieces)
		return err;
	qsort(census->pieces, census->nr_pieces, sizeof(*census->pieces), by_key);
	for (size_t first = 0, end = 0; !err && first < census->nr_pieces; first = end) {
		while (end < census->nr_pieces &&
		       kvp_key_equal(&census->pieces[end].key, &census->pieces[first].key))
			end++;
		err = resolve(census, census->pieces + first, census->pieces + end);
	}
	return err;
}

static int by_size(const void *left, const void *right)
{
	const struct kvp_space_usage *a = left, *b = right;
	int order = compare(b->value_bytes, a->value_bytes);

	return order ? order : memcmp(&a->id, &b->id, sizeof(a->id));
}

/* Frees the tallies in any case. */
static int list_spaces(struct census *census)
{
	struct kvp_survey *survey = census->survey;

	survey->spaces = calloc(census->tallies.nr_entries + 1, sizeof(*survey->spaces));
	for (struct tally *tally = census->newest, *older; tally; tally = older) {
		if (survey->spaces)
			survey->spaces[survey->nr_spaces++] = tally->usage;
		older = tally->older;
		kvp_index_remove(&census->tallies, &tally->node);
		free(tally);
	}
	kvp_index_resize(&census->tallies, 0);
	if (!survey->spaces)
		return out_of_memory();
	qsort(survey->spaces, survey->nr_spaces, sizeof(*survey->spaces), by_size);
	return 0;
}

int kvp_survey_count_blocks(struct kvp_survey *survey)
{
	uint64_t pass_records =
		survey->pass_records ? survey->pass_records : PASS_BYTES / sizeof(struct piece);
	struct census census = { survey, .nr_passes = kvp_max(
						 kvp_div_up(survey->nr_records, pass_records), 1) };
	struct kvp_first_error first = { 0 };

	for (; !first.err && census.pass < census.nr_passes; census.pass++)
		kvp_first_error_note(&first, run_pass(&census));
	free(census.pieces);
	kvp_first_error_note(&first, list_spaces(&census));
	return kvp_first_error_raise(&first);
}
