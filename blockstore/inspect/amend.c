/*
 * amend.c - rewrite roots and states in place.
 *
 * The commit number stays, so either version of a page counts by itself. The copy that does
 * not count is written first, and synced: a page that is torn has a sound twin.
 */
#include "blockstore/inspect/amend.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"

#define PAGE KVP_DISK_PAGE_BYTES

/* A region's next state. */
struct rewrite {
	struct kvp_image *image;
	const struct kvp_survey *survey; /* NULL: nothing is marked */
	uint8_t dropped_marks;
	struct kvp_disk_state state;
	char *page;
};

static int write_roots(struct kvp_image *image)
{
	int err = 0;

	kvp_disk_root_encode(&image->root, image->scratch);
	for (unsigned int i = 0; !err && i < 2; i++) {
		unsigned int copy = i ? image->root_copy : !image->root_copy;

		err = kvp_image_write_page(image, kvp_disk_root_offset(copy), image->scratch);
		if (!err)
			err = kvp_image_sync(image);
		if (!err)
			memcpy(image->roots + copy * PAGE, image->scratch, PAGE);
	}
	return err;
}

static int keep_record(void *context, const struct kvp_image_region *region, uint32_t number,
		       const struct kvp_disk_record *record)
{
	struct rewrite *rewrite = context;

	if (rewrite->survey && kvp_survey_marks(rewrite->survey, kvp_record_place(region, number)) &
				       rewrite->dropped_marks)
		return 0;
	if (number < region->state.nr_paged)
		kvp_disk_state_set_live(rewrite->page, number);
	else
		kvp_disk_record_encode(record, rewrite->page, rewrite->state.nr_records++);
	return 0;
}

/* Records that a walk leaves out, as unreadable or invalidated, are dropped too. */
static void build_state(struct rewrite *rewrite, const struct kvp_image_region *region)
{
	struct kvp_image_walk walk = { .visit = keep_record, .context = rewrite };

	memset(rewrite->page, 0, PAGE);
	if (region->copy < 0)
		return;
	rewrite->state = region->state;
	rewrite->state.nr_records = 0;
	kvp_image_walk(rewrite->image, region, &walk);
	kvp_disk_state_seal(&rewrite->image->root, &rewrite->state, rewrite->page);
}

static int write_state(struct rewrite *rewrite, const struct kvp_image_region *region,
		       unsigned int copy)
{
	struct kvp_image *image = rewrite->image;
	int err;

	if (!memcmp(region->pages[copy], rewrite->page, PAGE))
		return 0;
	err = kvp_image_write_page(image,
				   kvp_disk_state_offset(&image->root, region->state.region, copy),
				   rewrite->page);
	return err ? err : kvp_image_sync(image);
}

static int rewrite_states(struct kvp_image *image, const struct kvp_survey *survey,
			  uint8_t dropped_marks)
{
	struct rewrite rewrite = { image, survey, dropped_marks,
				   .page = aligned_alloc(PAGE, PAGE) };
	struct kvp_image_region region;
	int err = 0;

	if (!rewrite.page)
		return kvp_fail(-ENOMEM, "the system refused memory for a repair");
	for (uint32_t i = 0; !err && i < image->nr_regions; i++) {
		kvp_image_read_states(image, i, &region);
		build_state(&rewrite, &region);
		err = write_state(&rewrite, &region, region.copy == 0);
		if (!err)
			err = write_state(&rewrite, &region, region.copy != 0);
	}
	free(rewrite.page);
	return err;
}

/* Either of its states would count again once the file had grown past the region. */
static int cut_partial_region(struct kvp_image *image)
{
	int err =
		kvp_image_truncate(image, kvp_disk_region_offset(&image->root, image->nr_regions));

	return err ? err : kvp_image_sync(image);
}

/*
 * Dropping a block would uncover an earlier value of its key, so those go first. That
 * renumbers the records in states, so it takes a new survey to go on.
 */
int kvp_amend_repair(const struct kvp_survey *survey)
{
	struct kvp_image *image = survey->image;
	struct kvp_survey again = { image, .check_payloads = true,
				    .pass_records = survey->pass_records };
	int err = write_roots(image);

	if (!err && survey->truncated)
		err = cut_partial_region(image);
	if (err || !survey->nr_superseded)
		return err ? err : rewrite_states(image, survey, KVP_MARK_DAMAGED);
	err = rewrite_states(image, survey, KVP_MARK_SUPERSEDED);
	if (!err)
		err = kvp_survey_run(&again);
	if (!err)
		err = rewrite_states(image, &again, KVP_MARK_DAMAGED);
	kvp_survey_free(&again);
	return err;
}

int kvp_amend_purge_space(struct kvp_image *image, const struct kvp_space_id *space)
{
	struct kvp_disk_root *root = &image->root;
	int err = 0;

	/* Once no state calls their records live, the tombstones are of no more use. */
	if (root->nr_tombstones == KVP_DISK_TOMBSTONES) {
		err = write_roots(image);
		if (!err)
			err = rewrite_states(image, NULL, 0);
		if (err)
			return err;
		root->nr_tombstones = 0;
	}
	root->tombstones[root->nr_tombstones++] =
		(struct kvp_disk_tombstone){ *space, root->next_sequence };
	return write_roots(image);
}

int kvp_amend_purge(struct kvp_image *image)
{
	bool rooted = image->condition == KVP_IMAGE_ROOTED;
	int err;

	if (image->condition == KVP_IMAGE_EMPTY)
		return 0;
	err = kvp_image_truncate(image, rooted ? KVP_DISK_HEAD_BYTES : 0);
	if (!err)
		err = kvp_image_sync(image);
	if (err)
		return err;
	image->nr_regions = 0;
	image->root.nr_tombstones = 0;
	if (rooted)
		return write_roots(image);
	image->condition = KVP_IMAGE_EMPTY;
	return 0;
}
