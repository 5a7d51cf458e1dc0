/* kept.c - what a lossy policy has left of one KV head, as the pager lists it. */
#include "tools/load/kept.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"

void kvp_kept_destroy(struct kvp_kept *kept)
{
	free(kept->values);
	free(kept->keys);
	free(kept->tokens);
	*kept = (struct kvp_kept){ .geometry = kept->geometry };
}

static int grow(struct kvp_kept *kept, bool with_rows)
{
	/* With some to spare, since a head in decode gains a token at each step. */
	uint32_t capacity = kept->nr_tokens + kept->nr_tokens / 8 + 1;

	kvp_kept_destroy(kept);
	kept->tokens = calloc(capacity, sizeof(*kept->tokens));
	if (with_rows) {
		kept->keys = calloc(capacity, kept->geometry->key_dim * sizeof(float));
		kept->values = calloc(capacity, kept->geometry->value_dim * sizeof(float));
	}
	if (!kept->tokens || (with_rows && (!kept->keys || !kept->values)))
		return kvp_fail(-ENOMEM, "no memory to read back a head of %u tokens", capacity);
	kept->capacity = capacity;
	return 0;
}

static int fetch(struct kvp_kept *kept, struct kvp_seq *seq, uint32_t layer, uint32_t head,
		 bool with_rows)
{
	int err = kvp_seq_read_head(seq, layer, head, 0, NULL, NULL, NULL, &kept->nr_tokens);

	if (!err && (kept->nr_tokens > kept->capacity || (with_rows && !kept->keys)))
		err = grow(kept, with_rows);
	if (err)
		return err;
	kept->layer = layer;
	kept->head = head;
	return kvp_seq_read_head(seq, layer, head, kept->capacity, kept->tokens,
				 with_rows ? kept->keys : NULL, with_rows ? kept->values : NULL,
				 &kept->nr_tokens);
}

int kvp_kept_read(struct kvp_kept *kept, struct kvp_seq *seq, uint32_t layer, uint32_t head)
{
	return fetch(kept, seq, layer, head, true);
}

int kvp_kept_list(struct kvp_kept *kept, struct kvp_seq *seq, uint32_t layer, uint32_t head)
{
	return fetch(kept, seq, layer, head, false);
}
