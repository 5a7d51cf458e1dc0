/* lesson.c - bring a lesson from a device to the host, now or by mail. */
#include "pager/policy/lesson.h"

#include <stdalign.h>
#include <string.h>

#include "base/order.h"
#include "pager/gather.h"

/* A head that has learnt nothing for so many tokens goes before the others. */
#define OVERDUE_TOKENS 32

struct kvp_lesson_letter {
	struct kvp_letter letter;
	struct kvp_lesson lesson;
	uint32_t *positions; /* [nr_slots] as they were, if it has weights */
	alignas(64) char rows[]; /* and then the weights, and the positions */
};

uint64_t kvp_lesson_rows_bytes(const struct kvp_lesson *lesson)
{
	const struct kvp_layout *layout = &lesson->table->ledger->layer->layout;

	return kvp_rows_bytes(lesson->queries, lesson->end - lesson->first_sampled, lesson->group,
			      layout->key_dim) +
	       kvp_rows_bytes(lesson->output,
			      lesson->output.data ? lesson->end - lesson->position : 0,
			      lesson->group, layout->value_dim);
}

void kvp_lesson_fetch(struct kvp_lesson *lesson, char *to, struct kvp_courier *courier)
{
	const struct kvp_layout *layout = &lesson->table->ledger->layer->layout;

	if (lesson->first_sampled < lesson->end)
		to = kvp_courier_fetch(courier, to, &lesson->queries,
				       lesson->end - lesson->first_sampled, lesson->group,
				       layout->key_dim);
	/* The host's own is there once the work has run, and cannot be copied before. */
	if (lesson->output.on_device)
		kvp_courier_fetch(courier, to, &lesson->output, lesson->end - lesson->position,
				  lesson->group, layout->value_dim);
}

/* Whether the weight in the old @slot is that of the token at @position. */
static bool was_at(const struct kvp_lesson_letter *sent, uint32_t position, uint32_t slot)
{
	return slot < sent->lesson.nr_slots && sent->positions[slot] == position &&
	       position < sent->letter.length;
}

/* Holes and later tokens may get any weight: scorers that learn by mail ignore theirs. */
static bool slots_have_moved(const struct kvp_lesson_letter *sent)
{
	const struct kvp_table *table = sent->lesson.table;
	const uint32_t *positions = table->ledger->positions;
	uint32_t nr_slots = kvp_ledger_slots(table), end = sent->lesson.end;
	uint32_t slot = kvp_min(nr_slots, sent->lesson.nr_slots);

	if (nr_slots < sent->lesson.nr_slots)
		return true;
	/* Mostly all but the last page are just as they were. */
	slot = kvp_excess(slot, kvp_page_tokens(table));
	if (sent->letter.length < end ||
	    memcmp(positions, sent->positions, slot * sizeof(*positions)) != 0)
		slot = 0;
	for (; slot < nr_slots; slot++)
		if (positions[slot] < end && !was_at(sent, positions[slot], slot))
			return true;
	return false;
}

/* Lists, by rising position, the tokens that have left their old slots. Returns how many. */
static uint32_t list_departed(const struct kvp_lesson_letter *sent, uint64_t *picks,
			      uint64_t *spare)
{
	const struct kvp_table *table = sent->lesson.table;
	uint32_t nr_slots = kvp_ledger_slots(table), nr_picks = 0;

	for (uint32_t slot = 0; slot < sent->lesson.nr_slots; slot++) {
		uint32_t position = sent->positions[slot];

		if (position < kvp_min(sent->letter.length, KVP_HOLE) &&
		    (slot >= nr_slots || table->ledger->positions[slot] != position))
			picks[nr_picks++] = kvp_pick(position, slot);
	}
	kvp_sort(picks, spare, nr_picks);
	return nr_picks;
}

/* The index of the pick with @position, or @nr_picks. Tries @guess first. */
static uint32_t find_pick(const uint64_t *picks, uint32_t nr_picks, uint32_t position,
			  uint32_t guess)
{
	uint32_t low = 0, high = nr_picks;

	if (guess < nr_picks && kvp_pick_position(picks[guess]) == position)
		return guess;
	while (low < high) {
		uint32_t middle = low + (high - low) / 2;

		if (kvp_pick_position(picks[middle]) < position)
			low = middle + 1;
		else
			high = middle;
	}
	return low < nr_picks && kvp_pick_position(picks[low]) == position ? low : nr_picks;
}

/* Leaves the weights in @to, by the table's present slots. @picks has two for each old slot. */
static void realign(struct kvp_lesson_letter *sent, float *to, uint64_t *picks)
{
	struct kvp_lesson *lesson = &sent->lesson;
	const uint32_t *positions = lesson->table->ledger->positions;
	uint32_t nr_picks = list_departed(sent, picks, picks + lesson->nr_slots), found = 0;
	size_t nr_rows = (size_t)(lesson->end - lesson->position) * lesson->group;
	size_t nr_slots = kvp_ledger_slots(lesson->table);

	for (size_t slot = 0; slot < nr_slots; slot++) {
		uint32_t from = positions[slot] < lesson->end ? slot : KVP_NO_TOKEN;

		if (from != KVP_NO_TOKEN && !was_at(sent, positions[slot], slot)) {
			found = find_pick(picks, nr_picks, positions[slot], found + 1);
			from = found < nr_picks ? kvp_pick_slot(picks[found]) : KVP_NO_TOKEN;
		}
		for (size_t row = 0; row < nr_rows; row++)
			to[row * nr_slots + slot] =
				from == KVP_NO_TOKEN ?
					0 :
					lesson->weights[row * lesson->nr_slots + from];
	}
	lesson->weights = to;
	lesson->nr_slots = nr_slots;
}

static void observe_realigned(struct kvp_lesson_letter *sent)
{
	struct kvp_lesson *lesson = &sent->lesson;
	struct kvp_pager *pager = sent->letter.seq->pager;
	uint64_t picks_bytes = 2 * sizeof(uint64_t) * lesson->nr_slots;
	uint64_t weights_bytes = sizeof(float) * (lesson->end - lesson->position) * lesson->group *
				 kvp_ledger_slots(lesson->table);
	struct kvp_scratch scratch;

	if (kvp_scratch_get_unlocked(pager, picks_bytes + weights_bytes, &scratch))
		return;
	realign(sent, (void *)((char *)scratch.data + picks_bytes), scratch.data);
	kvp_observe(lesson);
	kvp_scratch_put_unlocked(pager, &scratch);
}

static void read_lesson(struct kvp_letter *letter)
{
	struct kvp_lesson_letter *sent = container_of(letter, struct kvp_lesson_letter, letter);

	if (sent->positions && slots_have_moved(sent))
		observe_realigned(sent);
	else
		kvp_observe(&sent->lesson);
}

struct kvp_lesson_letter *kvp_lesson_address(struct kvp_lesson *lesson)
{
	const struct kvp_table *table = lesson->table;
	bool scored = lesson->first_scored < lesson->end;
	bool overdue = lesson->position >= lesson->previous_end + OVERDUE_TOKENS;
	uint64_t rows_bytes = kvp_lesson_rows_bytes(lesson);
	uint64_t nr_words = scored ? kvp_lesson_weights(lesson) + lesson->nr_slots : 0;
	struct kvp_lesson_letter *sent = kvp_letter_create_or_collect(
		table->seq, sizeof(*sent) + rows_bytes + nr_words * sizeof(float),
		overdue ? KVP_URGENCY_OVERDUE_LESSON : KVP_URGENCY_LESSON);

	if (!sent)
		return NULL;
	lesson->weights = scored ? (void *)(sent->rows + rows_bytes) : NULL;
	sent->letter.read = read_lesson;
	sent->lesson = *lesson;
	sent->positions = scored ? (void *)(lesson->weights + kvp_lesson_weights(lesson)) : NULL;
	return sent;
}

void kvp_lesson_send(struct kvp_lesson_letter *sent, struct kvp_courier *courier)
{
	if (sent->positions)
		memcpy(sent->positions, sent->lesson.table->ledger->positions,
		       sent->lesson.nr_slots * sizeof(*sent->positions));
	kvp_lesson_fetch(&sent->lesson, sent->rows, courier);
	kvp_lesson_count(&sent->lesson);
	kvp_list_add_tail(&courier->letters, &sent->letter.link);
}

void kvp_lesson_discard(struct kvp_lesson_letter *sent, uint64_t fence)
{
	kvp_dma_put(sent->letter.seq->pager, sent, fence);
}
