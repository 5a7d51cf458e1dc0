/*
 * table.h - one sequence's block table for one stream.
 *
 * An entry names a descriptor and, while it is mapped, also holds the frame's
 * address in the flat array that kernels read. Mapping is what keeps a page in
 * RAM, and reclaim works by unmapping. So one claim on a table protects all its
 * resident pages at once, and a shared page stays while any sharer wants it.
 *
 * Invariants:
 *  T1. While a table is claimed, its mapped entries stay mapped, their frames
 *      do not move, and the arrays are not reallocated.
 *  T2. Every entry in [mapped_from, used pages) is MAPPED.
 *  T3. No entry below lowest_kept is AHEAD or MAPPED.
 *  T4. The fence covers all work on the table's mapped pages.
 *  T5. Whatever changes what kernels read of an entry marks it in the mirror.
 *
 * Only the sequence's caller changes which pages and tokens a table has.
 */
#ifndef KVP_PAGER_TABLE_H
#define KVP_PAGER_TABLE_H

#include "pager/mirror.h"
#include "pager/page.h"

enum kvp_entry_state {
	KVP_ENTRY_UNMAPPED,
	KVP_ENTRY_WINDOW, /* mapped for one use; its read may be unfinished */
	KVP_ENTRY_AHEAD, /* kept; its read may be unfinished */
	KVP_ENTRY_MAPPED, /* kept and readable */
};

#define KVP_NO_PAGE UINT32_MAX

struct kvp_table {
	struct kvp_seq *seq;
	struct kvp_class *class; /* of the pages that it appends */
	struct kvp_ledger *ledger; /* NULL under "exact", where a slot's number is its position */
	struct kvp_mirror *mirror; /* NULL without a device */
	struct kvp_page_ref *refs; /* [capacity]; owner_bits is the entry's state */
	struct kvp_page **pages; /* [capacity] */
	struct kvp_page *spare; /* reserved by the open step, to copy a shared last page into */
	uint32_t capacity;
	uint32_t first_page; /* those before it were trimmed */
	uint32_t nr_pages; /* the open step's blank pages included */
	uint32_t nr_tokens; /* appended, whether or not they are kept */
	uint32_t nr_slots; /* the next token's slot */
	uint8_t format; /* of the pages that it appends */
	bool twins; /* the open step shares them with the archive: see recall/twin.h */
	uint64_t page_bytes; /* the frames that its pages would take */
	uint64_t kept_bytes;
	uint64_t window_bytes;

	uint32_t nr_kept;
	uint32_t nr_window;
	uint32_t mapped_from;
	uint32_t lowest_kept;
	uint32_t awaited; /* an entry that reclaim must leave alone, or KVP_NO_PAGE */
	uint32_t nr_holds; /* reclaim leaves the whole table alone */
	uint32_t nr_claims;
	struct kvp_list claimed_link;
	uint64_t generation; /* pager->generation when the addresses were last right */
	uint64_t fence;
};

static inline enum kvp_entry_state kvp_entry_state(const struct kvp_table *table, uint32_t index)
{
	return table->refs[index].owner_bits;
}

static inline bool kvp_entry_is_kept(enum kvp_entry_state state)
{
	return state >= KVP_ENTRY_AHEAD;
}

static inline void kvp_entry_touch(struct kvp_table *table, uint32_t index)
{
	if (table->mirror)
		kvp_spans_add(&table->mirror->entries, index, index + 1);
}

/* Maps, unmaps or reclassifies an entry. To be mapped, its page must have a frame. */
void kvp_entry_set(struct kvp_table *table, uint32_t index, enum kvp_entry_state state);

void kvp_table_init(struct kvp_table *table, struct kvp_seq *seq, struct kvp_class *class);

/* The pages that hold tokens are those below this. */
uint32_t kvp_table_used_pages(const struct kvp_table *table);

/* The first page that a query at @position might see through @window. */
uint32_t kvp_table_first_visible(const struct kvp_table *table, uint32_t window, uint32_t position);

/* Where the table's pages of @format live. Its sequence is a user of that class. */
struct kvp_class *kvp_table_class(const struct kvp_table *table, uint8_t format);

static inline struct kvp_class *kvp_entry_class(const struct kvp_table *table, uint32_t index)
{
	uint8_t format = table->refs[index].format;

	return format == table->format ? table->class : kvp_table_class(table, format);
}

/* The metadata of one entry, and of the table with room for @capacity of them. */
uint64_t kvp_entry_bytes(const struct kvp_table *table);
uint64_t kvp_table_cost(const struct kvp_table *table, uint32_t capacity);

/* The capacity that it would take on to hold @nr_pages. */
uint32_t kvp_table_capacity(const struct kvp_table *table, uint32_t nr_pages);

/* The metadata that this would add. */
static inline uint64_t kvp_table_growth(const struct kvp_table *table, uint32_t nr_pages)
{
	return kvp_excess(kvp_table_cost(table, kvp_table_capacity(table, nr_pages)),
			  kvp_table_cost(table, table->capacity));
}

/* Larger arrays are admitted. */
int kvp_table_resize(struct kvp_table *table, uint32_t capacity);

/* Keeps only the first @nr_words of the ledger's state, which its owner has packed already. */
void kvp_table_narrow(struct kvp_table *table, uint32_t nr_words);

/*
 * For tables with a ledger. A vacant entry has no page, and T2 and T3 lapse
 * once entries change places; kvp_ledger_tidy() ends both, by reindexing.
 */
void kvp_table_vacate(struct kvp_table *table, uint32_t index);
void kvp_table_move(struct kvp_table *table, uint32_t to, uint32_t from);
void kvp_table_swap(struct kvp_table *table, uint32_t a, uint32_t b);
void kvp_table_reindex(struct kvp_table *table);

/* Gives a vacant entry, or the one after the last, a blank page. It is admitted. */
int kvp_table_place(struct kvp_table *table, uint32_t index, uint8_t format);

/* Adds blank pages up to @nr_pages. They and the larger arrays are admitted. */
int kvp_table_extend(struct kvp_table *table, uint32_t nr_pages);

/* Gives the empty @table arrays as long as @parent's, which are admitted. */
int kvp_table_fit(struct kvp_table *table, const struct kvp_table *parent);

/* Then makes it share all of @parent's pages. */
void kvp_table_share(struct kvp_table *table, const struct kvp_table *parent);

/* Appends a shared page, filled by work up to @fence, to whole ones. The arrays have room. */
void kvp_table_adopt(struct kvp_table *table, struct kvp_page *page, uint32_t nr_tokens,
		     uint64_t fence);

/* Drops the tokens from @nr_tokens on, and whatever a step reserved. */
void kvp_table_truncate(struct kvp_table *table, uint32_t nr_tokens);

/* Drops the pages below @first_page. */
void kvp_table_trim(struct kvp_table *table, uint32_t first_page);

/* Unmaps the entries that were read ahead and never used. */
void kvp_table_close_window(struct kvp_table *table);

/* Claims nest. Work on the table goes after table->fence; hand its own fence back. */
void kvp_table_claim(struct kvp_table *table);
void kvp_table_unclaim(struct kvp_table *table, uint64_t fence);

#endif
