/* mail.c - hear from a device without waiting for it. */
#include "pager/mail.h"

#include "pager/build.h"

void kvp_mail_init(struct kvp_mail *mail)
{
	kvp_list_init(&mail->news);
	kvp_list_init(&mail->builds);
}

void *kvp_letter_create(struct kvp_seq *seq, uint64_t len_bytes, enum kvp_urgency urgency)
{
	struct kvp_letter *letter =
		kvp_dma_try(seq->pager, len_bytes, seq->pager->plan.dma_bytes / 8 * urgency);

	if (letter) {
		*letter = (struct kvp_letter){ .seq = seq, .length = UINT32_MAX };
		kvp_list_init(&letter->link);
	}
	return letter;
}

void *kvp_letter_create_or_collect(struct kvp_seq *seq, uint64_t len_bytes,
				   enum kvp_urgency urgency)
{
	void *letter = kvp_letter_create(seq, len_bytes, urgency);

	if (!letter && !kvp_mail_read(seq, false))
		letter = kvp_letter_create(seq, len_bytes, urgency);
	if (!letter && kvp_mail_collect(seq->pager, KVP_COLLECT_ARRIVED))
		letter = kvp_letter_create(seq, len_bytes, urgency);
	return letter;
}

void kvp_letter_post(struct kvp_letter *letter, struct kvp_list *queue, uint64_t fence, int err)
{
	kvp_list_remove(&letter->link);
	letter->fence = fence;
	if (err)
		kvp_dma_put(letter->seq->pager, letter, fence);
	else
		kvp_list_add_tail(queue, &letter->link);
}

static bool has_arrived(const struct kvp_pager *pager, const struct kvp_list *queue)
{
	return !kvp_list_empty(queue) &&
	       pager->backend->ops->is_reached(
		       pager->backend, kvp_list_first(queue, struct kvp_letter, link)->fence);
}

int kvp_mail_take(struct kvp_pager *pager, struct kvp_list *queue, bool waits, struct kvp_list *out)
{
	uint64_t reached = 0;
	int err = 0;

	kvp_list_init(out);
	if (waits && !kvp_list_empty(queue)) {
		kvp_list_for_each(at, queue)
			reached =
				kvp_max(reached, container_of(at, struct kvp_letter, link)->fence);
		pthread_mutex_unlock(&pager->lock);
		err = pager->backend->ops->wait(pager->backend, reached);
		pthread_mutex_lock(&pager->lock);
	}
	while (!err && !kvp_list_empty(queue)) {
		struct kvp_letter *letter = kvp_list_first(queue, struct kvp_letter, link);

		if (letter->fence > reached && !has_arrived(pager, queue))
			break;
		reached = kvp_max(reached, letter->fence);
		kvp_list_remove(&letter->link);
		kvp_list_add_tail(out, &letter->link);
	}
	return err;
}

void kvp_mail_free(struct kvp_pager *pager, struct kvp_list *letters)
{
	kvp_list_for_each_safe(at, letters)
		kvp_dma_put(pager, container_of(at, struct kvp_letter, link), 0);
}

int kvp_mail_read(struct kvp_seq *seq, bool waits)
{
	struct kvp_mail *mail = kvp_seq_mail(seq);
	struct kvp_list letters;
	int err;

	if (!mail)
		return 0;
	err = kvp_mail_take(seq->pager, &mail->news, waits, &letters);
	if (kvp_list_empty(&letters))
		return err;
	pthread_mutex_unlock(&seq->pager->lock);
	kvp_list_for_each(at, &letters) {
		struct kvp_letter *letter = container_of(at, struct kvp_letter, link);

		letter->read(letter);
	}
	pthread_mutex_lock(&seq->pager->lock);
	kvp_mail_free(seq->pager, &letters);
	return 0;
}

int kvp_mail_catch_up(struct kvp_seq *seq, bool waits)
{
	int err = kvp_mail_read(seq, waits);

	return err || seq->step_tokens ? err : kvp_builds_finish(seq, waits);
}

static void truncate_queue(struct kvp_pager *pager, struct kvp_list *queue, uint32_t nr_tokens)
{
	kvp_list_for_each_safe(at, queue) {
		struct kvp_letter *letter = container_of(at, struct kvp_letter, link);

		letter->length = kvp_min(letter->length, nr_tokens);
		if (nr_tokens)
			continue;
		kvp_list_remove(at);
		kvp_dma_put(pager, letter, letter->fence);
	}
}

void kvp_mail_truncate(struct kvp_seq *seq, uint32_t nr_tokens)
{
	struct kvp_mail *mail = kvp_seq_mail(seq);

	if (!mail)
		return;
	truncate_queue(seq->pager, &mail->news, nr_tokens);
	truncate_queue(seq->pager, &mail->builds, nr_tokens);
	if (!nr_tokens)
		mail->shadow_bytes = mail->next_round = 0;
}

static bool is_collected(const struct kvp_seq *seq, enum kvp_collection which)
{
	const struct kvp_mail *mail = kvp_seq_mail(seq);
	bool can_build = !seq->step_tokens && kvp_builds_pending(seq);

	if (which == KVP_COLLECT_ARRIVED)
		return has_arrived(seq->pager, &mail->news) ||
		       (can_build && has_arrived(seq->pager, &mail->builds));
	return can_build || (which == KVP_COLLECT_ALL && !kvp_list_empty(&mail->news));
}

bool kvp_mail_collect(struct kvp_pager *pager, enum kvp_collection which)
{
	bool any = false;

	if (!pager->dma.used_bytes)
		return false;
	/* The turn keeps a sequence on the list while the lock is dropped. */
	kvp_for_each_seq(seq, pager) {
		if (seq->busy || seq->outer || !is_collected(seq, which))
			continue;
		seq->busy = any = true;
		/* The sequence's own calls will meet the same error. */
		(void)kvp_mail_catch_up(seq, which != KVP_COLLECT_ARRIVED);
		seq->busy = false;
		pthread_cond_broadcast(&pager->progress);
	}
	return any;
}

void kvp_mail_shrink(struct kvp_pager *pager)
{
	if (!kvp_dma_is_oversized(pager))
		return;
	kvp_mail_collect(pager, KVP_COLLECT_ALL);
	/* For the letters of sequences that were freed. */
	pthread_mutex_unlock(&pager->lock);
	(void)pager->backend->ops->wait(pager->backend, KVP_FENCE_ALL);
	pthread_mutex_lock(&pager->lock);
	kvp_dma_trim(pager);
}
