/*
 * survey.h - what an image holds, and what in it is damaged.
 *
 * Blocks are counted by the rules of recovery, but in bounded memory: beyond a fixed
 * amount it takes a few words for each region and namespace, and a byte for each
 * record of a region that has something to drop.
 */
#ifndef KVP_BLOCKSTORE_INSPECT_SURVEY_H
#define KVP_BLOCKSTORE_INSPECT_SURVEY_H

#include "blockstore/inspect/image.h"

enum kvp_damage_kind {
	KVP_DAMAGE_ROOT, /* one copy */
	KVP_DAMAGE_STATE, /* likewise */
	KVP_DAMAGE_REGION, /* no state counts, so whatever it held is lost */
	KVP_DAMAGE_TRUNCATED, /* the file ends inside a region that was in use */
	KVP_DAMAGE_DIRECTORY,
	KVP_DAMAGE_PAYLOAD,
	KVP_DAMAGE_INCOMPLETE, /* a block lacks pieces */
};

struct kvp_damage {
	enum kvp_damage_kind kind;
	uint64_t offset_bytes; /* in the file */
	uint32_t region; /* unless it is a root */
	uint32_t nr_records; /* lost with a directory or by truncation */
	/* For the last two kinds. */
	struct kvp_key key;
	struct kvp_space_id space;
	uint32_t value_bytes;
};

/* Why a record is to be dropped. */
enum kvp_mark {
	KVP_MARK_DAMAGED = 1 << 0, /* it or another piece of its block */
	KVP_MARK_SUPERSEDED = 1 << 1,
};

struct kvp_region_marks {
	uint32_t nr_records;
	uint8_t of_record[];
};

struct kvp_space_usage {
	struct kvp_space_id id;
	uint64_t nr_blocks;
	uint64_t value_bytes;
};

struct kvp_survey {
	/* The caller's. */
	struct kvp_image *image;
	bool check_payloads;
	uint64_t pass_records; /* how many to hold at once. 0: the default */
	void (*found)(void *context, const struct kvp_damage *damage); /* optional */
	void (*progress)(void *context, uint32_t nr_regions_checked); /* optional */
	void *context;

	/* Without the blocks that were found damaged. */
	uint64_t nr_blocks;
	uint64_t value_bytes;
	struct kvp_space_usage *spaces; /* the largest first */
	size_t nr_spaces;

	uint32_t nr_used_regions;
	uint64_t nr_records; /* live */
	uint64_t checked_bytes; /* of payloads */
	uint64_t nr_damaged; /* calls of found() */
	uint64_t nr_damaged_blocks; /* of those */
	uint64_t nr_superseded; /* records of a key that has a later value */
	bool interrupted; /* a commit is half done, which is no damage */
	bool truncated;
	struct kvp_region_marks **marks; /* [nr_regions], NULL where there are none */
};

/* The image must not be rootless. Damage is no error. Free it even after one. */
int kvp_survey_run(struct kvp_survey *survey);
void kvp_survey_free(struct kvp_survey *survey);

/* ---- For the survey's parts, and for repairs ---- */

/* Where a record is. */
struct kvp_record_place {
	uint32_t region;
	uint16_t number;
	uint16_t nr_in_region;
};

static inline struct kvp_record_place kvp_record_place(const struct kvp_image_region *region,
						       uint32_t number)
{
	return (struct kvp_record_place){ region->state.region, number,
					  region->state.nr_paged + region->state.nr_records };
}

static inline uint8_t kvp_survey_marks(const struct kvp_survey *survey,
				       struct kvp_record_place place)
{
	const struct kvp_region_marks *marks = survey->marks[place.region];

	return marks && place.number < marks->nr_records ? marks->of_record[place.number] : 0;
}

int kvp_survey_mark(struct kvp_survey *survey, struct kvp_record_place place, enum kvp_mark mark);
void kvp_survey_report(struct kvp_survey *survey, const struct kvp_damage *damage);

/* payloads.c. Marks the pieces that do not match their checksums. */
int kvp_survey_check_payloads(struct kvp_survey *survey);

/* census.c. Puts pieces together, counts blocks, and reports damaged blocks and directories. */
int kvp_survey_count_blocks(struct kvp_survey *survey);

#endif
