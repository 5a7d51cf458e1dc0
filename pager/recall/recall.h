/*
 * recall.h - eviction that can be undone.
 *
 * A sequence that recalls appends every token to its own tables, where its policy
 * keeps the hot ones, and to an archive. That is a hidden, exact sequence whose pages are the
 * first to leave RAM. A summary of each stays, from which attention chooses pages to read.
 *
 * Invariants:
 *  R1. The archive is as long as its owner, and in a step when that is. It has no turn of its own.
 *  R2. Only full pages have summaries. A page without one is always read, so a summary that
 *      could not be made costs time and never a token.
 *  R3. Attention sees a token once: the archive's copy of a hot token is a hole.
 *
 * These need the lock, unless they say otherwise.
 */
#ifndef KVP_PAGER_RECALL_RECALL_H
#define KVP_PAGER_RECALL_RECALL_H

#include "pager/recall/digest.h"

struct kvp_recall {
	struct kvp_seq *archive;
	enum kvp_summary summary;
	bool is_active; /* some token is in the archive alone */
	uint8_t least_heat; /* of a page that stays once it has been read */
	uint64_t room_bytes; /* for more of those */
	uint64_t nr_refaults;
	uint64_t refault_bytes;
	struct kvp_digest digests[]; /* one for each stream; their mean values follow */
};

static inline struct kvp_table *kvp_archive_table(const struct kvp_table *hot)
{
	return &hot->seq->recall->archive->tables[hot - hot->seq->tables];
}

static inline struct kvp_digest *kvp_digest_of(const struct kvp_table *hot)
{
	return &hot->seq->recall->digests[hot - hot->seq->tables];
}

/* By tokens, so a hot table gives its archive's count. */
static inline uint32_t kvp_full_pages(const struct kvp_table *table)
{
	return table->nr_tokens / kvp_page_tokens(table);
}

static inline uint32_t kvp_first_unsummarized(const struct kvp_table *hot)
{
	return kvp_max(kvp_digest_of(hot)->nr_pages, kvp_archive_table(hot)->first_page);
}

static inline uint64_t kvp_unsummarized_pages(const struct kvp_table *hot)
{
	return kvp_excess(kvp_full_pages(hot), kvp_first_unsummarized(hot));
}

/* The one whose tables hold every token in order, if there is one. */
static inline struct kvp_seq *kvp_seq_in_order(struct kvp_seq *seq)
{
	return seq->recall ? seq->recall->archive : seq;
}

/* The metadata that attaching takes, with what a fork of @parent, which may be NULL, copies. */
uint64_t kvp_recall_bytes(const struct kvp_model *model, const struct kvp_seq *parent);

/* To a sequence that has just got its policy. Detaching is for an empty one. */
int kvp_recall_attach(struct kvp_seq *seq);
void kvp_recall_detach(struct kvp_seq *seq);

/* All but the archive's pages, for which it only makes room in the tables. */
int kvp_recall_share(struct kvp_seq *child, const struct kvp_seq *parent);

/* Comes before the owner's own length is set. */
void kvp_recall_set_length(struct kvp_seq *seq, uint32_t nr_tokens);

/* The archive's metadata and the summaries; and the summaries alone. */
uint64_t kvp_recall_metadata_bytes(const struct kvp_seq *seq);
uint64_t kvp_recall_summary_bytes(const struct kvp_seq *seq);

/* The frames through which one attention call reads. */
uint64_t kvp_recall_staging_bytes(const struct kvp_seq *seq);

/* What it takes of a ratio whatever is hot: metadata, summaries to come, last pages and staging. */
uint64_t kvp_recall_fixed_bytes(const struct kvp_seq *seq);

/*
 * After a commit or a compression, in the sequence's turn: summarizes the new pages, and lets
 * go of those for which there is no room. May sleep.
 */
int kvp_recall_settle(struct kvp_seq *seq);

/* Whether an archive's page that has just been read stays. If so, it has taken its room. */
bool kvp_recall_admits(const struct kvp_table *archived, uint32_t index);

#endif
