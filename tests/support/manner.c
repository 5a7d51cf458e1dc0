/* manner.c - attend on a batch of shadows with a call's options, and have each result checked. */
#include "tests/support/manner.h"

#include <math.h>

#define MAX_Q_HEADS 16

int manner_attend(struct shadow *const *shadows, uint32_t nr_shadows, struct kvp_attend_call call,
		  uint32_t nr_queries, struct manner *manner, manner_check_fn *check)
{
	static const float sinks[MAX_Q_HEADS] = { 5, -1, 8, 0, 3, 6, -4, 7, 1, 2 };
	const struct kvp_layer_desc *desc = &shadows[0]->model->layers[call.layer];
	struct kvp_attend_item *items = test_alloc(nr_shadows, sizeof(*items));
	uint32_t *first_visible = test_alloc(nr_queries, sizeof(*first_visible));
	int err;

	require(desc->nr_q_heads <= MAX_Q_HEADS);
	call.scale = manner->sharpness / sqrtf((float)desc->key_dim);
	call.softcap = manner->softcap;
	call.sink_logits = manner->has_sinks ? sinks : NULL;
	for (uint32_t i = 0; i < nr_queries; i++)
		first_visible[i] = manner->first_visible + i;
	for (uint32_t i = 0; i < nr_shadows; i++) {
		items[i] = probe_item(shadows[i], call.layer, nr_queries, false);
		items[i].first_visible = manner->first_visible ? first_visible : NULL;
	}
	err = probe_attend(shadows[0], &call, items, nr_shadows);
	for (uint32_t i = 0; i < nr_shadows; i++) {
		require(err || !items[i].status);
		if (!items[i].status)
			check(shadows[i], &call, &items[i], manner);
		probe_free(&items[i]);
	}
	free(first_visible);
	free(items);
	return err;
}
