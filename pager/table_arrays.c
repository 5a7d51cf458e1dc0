/*
 * table_arrays.c - size and rearrange a table's arrays.
 *
 * They share one block, so that resizing either succeeds or changes nothing.
 */
#include <assert.h>
#include <string.h>

#include "pager/budget.h"
#include "pager/ledger.h"

enum column {
	REFS,
	PAGES,
	EXTRAS,
	POSITIONS,
	SHIFTS,
	STATE,
	NR_COLUMNS
};

/* The bytes that one entry has in each array before a given one; the last is the total. */
struct offsets {
	size_t of[NR_COLUMNS + 1];
};

static struct offsets offsets_of(const struct kvp_table *table)
{
	const struct kvp_ledger *ledger = table->ledger;
	size_t word_bytes = ledger ? kvp_page_tokens(table) * sizeof(uint32_t) : 0;
	const size_t widths[NR_COLUMNS] = {
		[REFS] = sizeof(*table->refs),
		[PAGES] = sizeof(void *),
		[EXTRAS] = ledger ? sizeof(*ledger->extras) : 0,
		[POSITIONS] = word_bytes,
		[SHIFTS] = ledger && ledger->has_shifts ? word_bytes : 0,
		[STATE] = ledger ? word_bytes * ledger->nr_words : 0,
	};
	struct offsets offsets = { 0 };

	for (int column = 0; column < NR_COLUMNS; column++)
		offsets.of[column + 1] = offsets.of[column] + widths[column];
	return offsets;
}

static size_t width_of(const struct offsets *offsets, int column)
{
	return offsets->of[column + 1] - offsets->of[column];
}

static void *column_at(const struct kvp_table *table, const struct offsets *offsets, int column,
		       uint32_t capacity)
{
	return capacity ? (char *)table->refs + offsets->of[column] * capacity : NULL;
}

uint64_t kvp_entry_bytes(const struct kvp_table *table)
{
	return offsets_of(table).of[NR_COLUMNS];
}

uint64_t kvp_table_cost(const struct kvp_table *table, uint32_t capacity)
{
	return kvp_metadata_cost(capacity * kvp_entry_bytes(table));
}

/* A ledger's entries are large, and count against a ratio, so it keeps none to spare. */
uint32_t kvp_table_capacity(const struct kvp_table *table, uint32_t nr_pages)
{
	return table->ledger ? nr_pages : kvp_array_capacity(table->capacity, nr_pages);
}

static void point_at_columns(struct kvp_table *table)
{
	struct offsets offsets = offsets_of(table);
	struct kvp_ledger *ledger = table->ledger;

	table->pages = column_at(table, &offsets, PAGES, table->capacity);
	if (!ledger)
		return;
	ledger->extras = column_at(table, &offsets, EXTRAS, table->capacity);
	ledger->positions = column_at(table, &offsets, POSITIONS, table->capacity);
	ledger->shifts =
		column_at(table, &offsets, SHIFTS, ledger->has_shifts ? table->capacity : 0);
	ledger->state = column_at(table, &offsets, STATE, table->capacity);
}

static void shift_column(struct kvp_table *table, const struct offsets *offsets, int column,
			 uint32_t capacity)
{
	if (table->nr_pages)
		memmove(column_at(table, offsets, column, capacity),
			column_at(table, offsets, column, table->capacity),
			table->nr_pages * width_of(offsets, column));
}

int kvp_table_resize(struct kvp_table *table, uint32_t capacity)
{
	struct offsets offsets;
	int err;

	if (capacity == table->capacity)
		return 0;
	assert(!table->nr_claims && capacity >= table->nr_pages);
	offsets = offsets_of(table);
	for (int column = PAGES; capacity < table->capacity && column < NR_COLUMNS; column++)
		shift_column(table, &offsets, column, capacity);
	err = kvp_metadata_resize(table->seq->pager, &table->refs,
				  table->capacity * offsets.of[NR_COLUMNS],
				  capacity * offsets.of[NR_COLUMNS]);
	if (err)
		return err;
	for (int column = STATE; capacity > table->capacity && column > REFS; column--)
		shift_column(table, &offsets, column, capacity);
	table->capacity = capacity;
	point_at_columns(table);
	/* The copy is charged as a part of the arrays, so it must shrink with them. */
	if (table->mirror &&
	    capacity < table->mirror->most_entries - table->mirror->most_entries / 4)
		kvp_mirror_forget(table->mirror, table->seq->pager->backend);
	return 0;
}

void kvp_table_narrow(struct kvp_table *table, uint32_t nr_words)
{
	uint64_t old_bytes = table->capacity * kvp_entry_bytes(table);

	table->ledger->nr_words = nr_words;
	kvp_metadata_resize(table->seq->pager, &table->refs, old_bytes,
			    table->capacity * kvp_entry_bytes(table));
	point_at_columns(table);
}

void kvp_table_move(struct kvp_table *table, uint32_t to, uint32_t from)
{
	struct offsets offsets;

	if (to == from)
		return;
	kvp_entry_touch(table, to);
	offsets = offsets_of(table);
	for (int column = 0; column < NR_COLUMNS; column++) {
		char *base = column_at(table, &offsets, column, table->capacity);
		size_t width = width_of(&offsets, column);

		memcpy(base + to * width, base + from * width, width);
	}
}

void kvp_table_swap(struct kvp_table *table, uint32_t a, uint32_t b)
{
	struct offsets offsets = offsets_of(table);

	if (a == b)
		return;
	kvp_entry_touch(table, a);
	kvp_entry_touch(table, b);
	for (int column = 0; column < NR_COLUMNS; column++) {
		char *base = column_at(table, &offsets, column, table->capacity);
		size_t width = width_of(&offsets, column);
		uint64_t word;

		for (size_t at = 0; at < width; at += sizeof(word)) {
			memcpy(&word, base + a * width + at, sizeof(word));
			memcpy(base + a * width + at, base + b * width + at, sizeof(word));
			memcpy(base + b * width + at, &word, sizeof(word));
		}
	}
}
