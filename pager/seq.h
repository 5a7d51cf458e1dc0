/* seq.h - a sequence: one block table for each stream of its model. */
#ifndef KVP_PAGER_SEQ_H
#define KVP_PAGER_SEQ_H

#include "pager/mail.h"
#include "pager/model.h"
#include "pager/table.h"

struct kvp_seq {
	/* Constant. */
	struct kvp_pager *pager;
	struct kvp_model *model;
	uint32_t flags;
	bool hidden; /* the cache's own, or an archive; in no statistics */
	struct kvp_policy *policy; /* NULL under "exact" */
	struct kvp_recall *recall; /* NULL unless its policy recalls */
	struct kvp_seq *owner; /* of an archive */
	struct kvp_seq *latent; /* the inner one, if its policy projects: see latent/latent.h */
	struct kvp_seq *outer; /* of an inner one */

	/* Changed only during the sequence's turn, and under the pager's lock. */
	uint32_t nr_tokens; /* committed */
	uint32_t step_tokens; /* 0 outside a step */
	pthread_t stepper; /* that began the step */
	uint64_t step_bytes; /* that it reserved */
	uint32_t nr_refusals; /* since its last step */
	bool step_failed; /* its layers may be torn */
	bool pinned;
	void *stream; /* the caller's, for device tensors */
	uint32_t token_capacity;
	int32_t *token_ids; /* NULL until a step gives some */
	uint64_t pinned_bytes; /* its part of pager->pinned_bytes */
	struct kvp_list mappings;
	struct kvp_lineage *lineage; /* NULL without a namespace */

	/* Under the pager's lock. */
	struct kvp_list link;
	bool busy; /* a call is having its turn */
	bool has_run;
	bool may_have_bulk; /* false once reclaim found nothing but last pages */
	bool may_trail; /* false once it found nothing behind the windows */
	bool stays_resident; /* its last step began with nothing to read in, and nothing has left */
	uint32_t hand; /* the table that reclaim takes from next */
	uint64_t nr_mapped;
	uint64_t last_used; /* by pager->clock */
	struct kvp_list lru_link;
	struct kvp_list bulky_link; /* or on the list of hidden ones */
	struct kvp_list trailing_link;
	struct kvp_list prefetch_link;
	uint32_t prefetch_stream;
	uint32_t prefetch_page;

	struct kvp_table tables[]; /* on a device, their mirrors follow, and then the mail */
};

#define kvp_for_each_seq(seq, pager) \
	kvp_list_for_each_item(seq, &(pager)->sequences, struct kvp_seq, link)

static inline bool kvp_seq_has_latents(const struct kvp_seq *seq)
{
	return seq->latent && seq->latent->nr_tokens;
}

static inline uint64_t kvp_seq_bytes(const struct kvp_model *model)
{
	uint64_t bytes = sizeof(struct kvp_seq) + model->nr_streams * sizeof(struct kvp_table);

	if (model->pager->backend->host_memory)
		return bytes;
	return bytes + model->nr_streams * sizeof(struct kvp_mirror) + sizeof(struct kvp_mail);
}

/* NULL without a device. */
static inline struct kvp_mail *kvp_seq_mail(const struct kvp_seq *seq)
{
	return seq->tables->mirror ? (void *)(seq->tables->mirror + seq->model->nr_streams) : NULL;
}

/* For work that involves the caller's tensors, if any of them is @on_device. */
static inline struct kvp_order kvp_seq_order(const struct kvp_seq *seq, bool on_device)
{
	return (struct kvp_order){ on_device ? KVP_QUEUE_CALLER : KVP_QUEUE_COMPUTE, 0,
				   seq->stream };
}

/* Called without the lock. Waits for the work so far. Returns @err, or else the backend's error. */
static inline int kvp_order_wait(struct kvp_backend *backend, const struct kvp_order *order,
				 int err)
{
	int wait_err = order->fence ? backend->ops->wait(backend, order->fence) : 0;

	return err ? err : wait_err;
}

/* Called without the lock. Takes it, and the sequence's turn. */
int kvp_seq_enter(struct kvp_seq *seq);

/* Gives both back, and passes @err through. */
int kvp_seq_leave(struct kvp_seq *seq, int err);

/* Needs no lock. For item @index of a batch, whose *@model is NULL before the first. */
int kvp_seq_check_item(const struct kvp_seq *seq, uint32_t index, bool well_formed,
		       const struct kvp_model **model);
/* As a batch takes its turns, none of which was taken before. */
int kvp_seq_check_in_batch(const struct kvp_seq *seq, const struct kvp_seq *first);

/* Refuses @action while a layer is mapped. */
int kvp_seq_check_unmapped(const struct kvp_seq *seq, const char *action);

/* Refuses to read a step that is torn. */
int kvp_seq_check_intact(const struct kvp_seq *seq);

/* Commits a length: drops whatever lies beyond it, and closes the step and the windows. */
void kvp_seq_set_length(struct kvp_seq *seq, uint32_t nr_tokens);

/* The capacity is admitted. */
int kvp_seq_resize_tokens(struct kvp_seq *seq, uint32_t capacity);

/* The frames that all its pages would take. */
uint64_t kvp_seq_page_bytes(const struct kvp_seq *seq);

/*
 * As in struct kvp_seq_stats, but without an archive, and as if every page were in RAM.
 * They need the turn or the lock.
 */
uint64_t kvp_seq_metadata_bytes(const struct kvp_seq *seq);
uint64_t kvp_seq_full_footprint(const struct kvp_seq *seq);
uint64_t kvp_seq_dense_16bit_bytes(const struct kvp_seq *seq);

/* Refuses @action during a step. */
int kvp_seq_check_between_steps(const struct kvp_seq *seq, const char *action);

/* An exact one, which is admitted. */
int kvp_seq_create_hidden(struct kvp_model *model, struct kvp_seq **out);

void kvp_seq_destroy(struct kvp_seq *seq);

static inline bool kvp_seq_is_carrier(const struct kvp_seq *seq)
{
	return seq->hidden && !seq->owner;
}

static inline void kvp_seq_enlist(struct kvp_seq *seq, struct kvp_list *list, struct kvp_list *link,
				  bool belongs)
{
	if (belongs == !kvp_list_empty(link))
		return;
	if (!belongs)
		kvp_list_remove(link);
	else if (kvp_seq_is_carrier(seq))
		kvp_list_add(list, link);
	else
		kvp_list_add_tail(list, link);
}

/*
 * A sequence is on the LRU list exactly while reclaim could take something from it. It leaves the
 * other lists once they have found nothing in it, so that reclaim does not meet it there again.
 */
static inline void kvp_seq_update_lru(struct kvp_seq *seq)
{
	struct kvp_pager *pager = seq->pager;
	bool can_give = seq->nr_mapped && !seq->pinned;
	bool is_bulky = can_give && (seq->may_have_bulk || kvp_seq_is_carrier(seq));

	kvp_seq_enlist(seq, &pager->lru, &seq->lru_link, can_give);
	kvp_seq_enlist(seq, seq->hidden ? &pager->hidden : &pager->bulky, &seq->bulky_link,
		       is_bulky);
	kvp_seq_enlist(seq, &pager->trailing, &seq->trailing_link,
		       is_bulky && seq->may_trail && !seq->hidden && seq->model->has_windows);
}

#endif
