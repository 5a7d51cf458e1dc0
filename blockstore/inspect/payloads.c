/*
 * payloads.c - check every live piece against its checksum, at the disk's speed.
 *
 * Neighbours are gathered into large reads, several of which are under way at once.
 * Reads are checked in the order of their start, so one running sum serves all pieces.
 */
#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/pages.h"
#include "blockstore/inspect/survey.h"
#include "blockstore/io.h"

#define PAGE KVP_DISK_PAGE_BYTES
#define NR_READS 16
#define READ_BYTES MIB
#define READ_PARTS 512
/* A piece is cut into parts of this size, which fit a read wherever they begin. */
#define PART_BYTES (READ_BYTES / 4)
/* Reading over a gap of up to this is cheaper than another request. */
#define GAP_BYTES (32 * KIB)

struct part {
	struct kvp_record_place place;
	uint64_t salt, checksum; /* of the piece */
	uint32_t at; /* in the read */
	uint32_t start_bytes; /* in the value */
	uint32_t len_bytes;
	bool last;
};

struct read {
	struct kvp_io_req req;
	struct iovec vector;
	sem_t finished;
	int err;
	char *buffer;
	uint64_t offset;
	uint32_t len_bytes;
	uint32_t nr_parts;
	struct part parts[READ_PARTS];
};

struct checker {
	struct kvp_survey *survey;
	struct kvp_io *io;
	char *buffers;
	uint64_t nr_started, nr_checked; /* the read being gathered is the next to start */
	/* Of the piece that is being checked. */
	uint64_t sum;
	bool unreadable;
	struct read reads[NR_READS];
};

static void finish_read(struct kvp_io_req *req, int err)
{
	struct read *read = container_of(req, struct read, req);

	read->err = err;
	sem_post(&read->finished);
}

/* One bad sector should cost only the blocks that are in it. */
static int read_alone(const struct kvp_image *image, const struct read *read,
		      const struct part *part)
{
	uint64_t at = part->at / PAGE * PAGE;

	return kvp_image_read(image, read->offset + at, read->buffer + at,
			      kvp_round_up(part->at + part->len_bytes, PAGE) - at);
}

static int check_part(struct checker *checker, const struct read *read, const struct part *part)
{
	bool sound;

	checker->unreadable |= read->err && read_alone(checker->survey->image, read, part);
	checker->sum += kvp_disk_checksum(part->salt, part->start_bytes, read->buffer + part->at,
					  part->len_bytes);
	checker->survey->checked_bytes += part->len_bytes;
	if (!part->last)
		return 0;
	sound = !checker->unreadable && checker->sum == part->checksum;
	checker->sum = 0;
	checker->unreadable = false;
	return sound ? 0 : kvp_survey_mark(checker->survey, part->place, KVP_MARK_DAMAGED);
}

static int check_oldest(struct checker *checker)
{
	struct read *read = &checker->reads[checker->nr_checked++ % NR_READS];
	int err = 0;

	while (sem_wait(&read->finished))
		continue;
	for (uint32_t i = 0; !err && i < read->nr_parts; i++)
		err = check_part(checker, read, &read->parts[i]);
	read->nr_parts = 0;
	return err;
}

static struct read *gathering(struct checker *checker)
{
	return &checker->reads[checker->nr_started % NR_READS];
}

/* Leaves the next one free. */
static int start_read(struct checker *checker)
{
	struct read *read = gathering(checker);

	if (!read->nr_parts)
		return 0;
	read->vector = (struct iovec){ read->buffer, read->len_bytes };
	read->req = (struct kvp_io_req){ .fd = checker->survey->image->fd,
					 .offset_bytes = read->offset,
					 .iov = &read->vector,
					 .nr_iov = 1,
					 .done = finish_read };
	kvp_io_submit(checker->io, &read->req);
	return ++checker->nr_started - checker->nr_checked < NR_READS ? 0 : check_oldest(checker);
}

static int add_part(struct checker *checker, uint64_t offset, struct part part)
{
	struct read *read = gathering(checker);
	uint64_t end = kvp_round_up(offset + part.len_bytes, PAGE);

	if (read->nr_parts == READ_PARTS || offset < read->offset ||
	    offset > read->offset + read->len_bytes + GAP_BYTES ||
	    end > read->offset + READ_BYTES) {
		int err = start_read(checker);

		if (err)
			return err;
		read = gathering(checker);
	}
	if (!read->nr_parts) {
		read->offset = offset / PAGE * PAGE;
		read->len_bytes = 0;
	}
	part.at = offset - read->offset;
	read->parts[read->nr_parts++] = part;
	read->len_bytes = kvp_max(read->len_bytes, end - read->offset);
	return 0;
}

static int add_piece(void *context, const struct kvp_image_region *region, uint32_t number,
		     const struct kvp_disk_record *record)
{
	struct checker *checker = context;
	uint64_t offset =
		kvp_disk_region_offset(&checker->survey->image->root, region->state.region) +
		record->offset_bytes;
	struct part part = { kvp_record_place(region, number),
			     kvp_disk_salt(&record->key, record->sequence),
			     .checksum = record->checksum };
	int err = 0;

	for (uint32_t done = 0; !err && !part.last; done += part.len_bytes) {
		part.start_bytes = record->start_bytes + done;
		part.len_bytes = kvp_min(record->len_bytes - done, PART_BYTES);
		part.last = done + part.len_bytes == record->len_bytes;
		err = add_part(checker, offset + done, part);
	}
	return err;
}

static int check_all(struct checker *checker)
{
	struct kvp_survey *survey = checker->survey;
	struct kvp_image_walk walk = { .visit = add_piece, .context = checker };
	struct kvp_image_region region;
	int err = 0;

	for (uint32_t i = 0; !err && i < survey->image->nr_regions; i++) {
		kvp_image_read_states(survey->image, i, &region);
		err = kvp_image_walk(survey->image, &region, &walk);
		if (survey->progress)
			survey->progress(survey->context, i + 1);
	}
	if (!err)
		err = start_read(checker);
	while (!err && checker->nr_checked < checker->nr_started)
		err = check_oldest(checker);
	return err;
}

static int run(struct checker *checker)
{
	int err = kvp_io_open_uring(&checker->io) ? kvp_io_open_threads(&checker->io) : 0;

	if (err)
		return err;
	for (int i = 0; i < NR_READS; i++) {
		sem_init(&checker->reads[i].finished, 0, 0);
		checker->reads[i].buffer = checker->buffers + i * READ_BYTES;
	}
	err = check_all(checker);
	kvp_io_close(checker->io);
	for (int i = 0; i < NR_READS; i++)
		sem_destroy(&checker->reads[i].finished);
	return err;
}

int kvp_survey_check_payloads(struct kvp_survey *survey)
{
	struct checker *checker = calloc(1, sizeof(*checker));
	char *buffers = kvp_pages_map(NR_READS * READ_BYTES);
	int err;

	if (checker && buffers) {
		checker->survey = survey;
		checker->buffers = buffers;
		err = run(checker);
	} else {
		err = kvp_fail(-ENOMEM, "the system refused memory for reading a store");
	}
	if (buffers)
		munmap(buffers, NR_READS * READ_BYTES);
	free(checker);
	return err;
}
