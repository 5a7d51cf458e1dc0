/*
 * survey.c - judge the roots and states, then run the other parts of a survey.
 *
 * A commit writes first states, then the first root, then the twins of both, with syncs
 * between. What a crash can leave of that is no damage.
 */
#include "blockstore/inspect/survey.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"

void kvp_survey_report(struct kvp_survey *survey, const struct kvp_damage *damage)
{
	survey->nr_damaged++;
	if (survey->found)
		survey->found(survey->context, damage);
}

int kvp_survey_mark(struct kvp_survey *survey, struct kvp_record_place place, enum kvp_mark mark)
{
	struct kvp_region_marks *marks = survey->marks[place.region];

	if (!marks) {
		marks = survey->marks[place.region] =
			calloc(1, sizeof(*marks) + place.nr_in_region);
		if (!marks)
			return kvp_fail(-ENOMEM, "the system refused memory for a list of damage");
		marks->nr_records = place.nr_in_region;
	}
	/* Under a peek, a region may have grown since it was last read. */
	if (place.number < marks->nr_records)
		marks->of_record[place.number] |= mark;
	return 0;
}

static void check_roots(struct kvp_survey *survey)
{
	const struct kvp_image *image = survey->image;
	unsigned int other = !image->root_copy;
	const char *page = image->roots + other * KVP_DISK_PAGE_BYTES;
	struct kvp_disk_root twin;

	if (!kvp_disk_root_decode(page, &twin))
		survey->interrupted = twin.commit != image->root.commit;
	else if (other && kvp_disk_is_blank(page) && image->root.next_sequence <= 1)
		survey->interrupted = true; /* its creation */
	else
		kvp_survey_report(survey, &(struct kvp_damage){
						  KVP_DAMAGE_ROOT,
						  .offset_bytes = kvp_disk_root_offset(other) });
}

/* Whether a state, sound or torn, is of a commit that has yet to reach both copies. */
static bool shows_interruption(const struct kvp_image *image, const struct kvp_image_region *region)
{
	uint64_t commit = image->root.commit;
	uint64_t first = kvp_disk_state_claimed_commit(&image->root, region->pages[0]);
	uint64_t second = kvp_disk_state_claimed_commit(&image->root, region->pages[1]);

	return first == commit + 1 || (region->copy == 0 && first == commit && second < commit &&
				       (second || kvp_disk_is_blank(region->pages[1])));
}

/* Whether the copy that does not count is at fault. If neither counts, whether either is. */
static bool is_suspect(const struct kvp_image *image, const struct kvp_image_region *region)
{
	struct kvp_disk_state state;
	int copy = region->copy < 0 ? 0 : !region->copy;

	if (region->copy < 0 && !kvp_disk_is_blank(region->pages[1]))
		return true;
	if (kvp_disk_state_decode(&image->root, region->state.region, region->pages[copy], &state))
		return false;
	return region->copy >= 0 || !kvp_disk_is_blank(region->pages[0]);
}

/* The copy that a commit was writing has a twin which counts, or has never been written. */
static bool may_be_torn(const struct kvp_image *image, const struct kvp_image_region *region)
{
	if (region->copy < 0)
		return kvp_disk_is_blank(region->pages[1]);
	return region->copy == 1 || region->state.commit == image->root.commit;
}

static void judge_states(struct kvp_survey *survey, uint32_t index)
{
	struct kvp_image *image = survey->image;
	struct kvp_image_region region;
	bool lost;

	kvp_image_read_states(image, index, &region);
	lost = region.copy < 0 && !kvp_disk_is_blank(region.pages[1]);
	if (!is_suspect(image, &region) || (survey->interrupted && may_be_torn(image, &region)))
		return;
	kvp_survey_report(survey, &(struct kvp_damage){ lost ? KVP_DAMAGE_REGION : KVP_DAMAGE_STATE,
							kvp_disk_state_offset(&image->root, index,
									      region.copy == 0),
							.region = index });
}

/* Suspects are judged afterwards, since any region may hold the sign of a crash. */
static void check_states(struct kvp_survey *survey)
{
	struct kvp_image *image = survey->image;
	uint32_t first_suspect = image->nr_regions, end_suspect = 0;
	struct kvp_image_region region;

	for (uint32_t i = 0; i < image->nr_regions; i++) {
		kvp_image_read_states(image, i, &region);
		survey->nr_used_regions += region.state.nr_live > 0;
		survey->nr_records += region.state.nr_live;
		survey->interrupted |= shows_interruption(image, &region);
		if (is_suspect(image, &region)) {
			first_suspect = kvp_min(first_suspect, i);
			end_suspect = i + 1;
		}
	}
	for (uint32_t i = first_suspect; i < end_suspect; i++)
		judge_states(survey, i);
}

/* Growth that failed may leave part of a region too, but a blank one. */
static void check_end(struct kvp_survey *survey)
{
	struct kvp_image *image = survey->image;
	struct kvp_image_region region;

	if (image->file_bytes <= kvp_disk_region_offset(&image->root, image->nr_regions))
		return;
	kvp_image_read_states(image, image->nr_regions, &region);
	survey->truncated = region.state.nr_live;
	if (survey->truncated)
		kvp_survey_report(survey,
				  &(struct kvp_damage){ KVP_DAMAGE_TRUNCATED, image->file_bytes,
							image->nr_regions,
							.nr_records = region.state.nr_live });
}

int kvp_survey_run(struct kvp_survey *survey)
{
	const struct kvp_image *image = survey->image;
	int err = 0;

	if (image->condition == KVP_IMAGE_ROOTLESS)
		return kvp_fail(-EBADMSG,
				"both superblocks of the store \"%.300s\" are damaged, so nothing "
				"in it can be read; purge all of it to use it again",
				image->path);
	if (image->condition == KVP_IMAGE_EMPTY)
		return 0;
	survey->marks = calloc(image->nr_regions + 1, sizeof(*survey->marks));
	if (!survey->marks)
		return kvp_fail(-ENOMEM, "the system refused memory for %u regions",
				image->nr_regions);
	check_roots(survey);
	check_states(survey);
	check_end(survey);
	if (survey->check_payloads)
		err = kvp_survey_check_payloads(survey);
	return err ? err : kvp_survey_count_blocks(survey);
}

void kvp_survey_free(struct kvp_survey *survey)
{
	for (uint32_t i = 0; survey->marks && i < survey->image->nr_regions; i++)
		free(survey->marks[i]);
	free(survey->marks);
	free(survey->spaces);
}
