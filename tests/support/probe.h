/* probe.h - attend on shadowed sequences, and check the outputs against the reference. */
#ifndef KVP_TESTS_SUPPORT_PROBE_H
#define KVP_TESTS_SUPPORT_PROBE_H

#include "tests/support/shadow.h"

/* An item with seeded f32 queries, an output and a log-sum-exp, and masses on request. */
struct kvp_attend_item probe_item(const struct shadow *shadow, uint32_t layer, uint32_t nr_queries,
				  bool with_mass);
void probe_check(const struct shadow *shadow, const struct kvp_attend_call *call,
		 const struct kvp_attend_item *item);
/* One KV head of that, against these [layer's tokens][dim] rows, with further @slack. */
void probe_check_head(const struct shadow *shadow, const struct kvp_attend_call *call,
		      const struct kvp_attend_item *item, uint32_t kv_head, const float *keys,
		      const float *values, double slack);
void probe_free(struct kvp_attend_item *item);

/* kvp_attend(), with the tensors where the batch's @first shadow has its own. */
int probe_attend(const struct shadow *first, const struct kvp_attend_call *call,
		 struct kvp_attend_item *items, uint32_t nr_items);

/* One batch. Checks each item that succeeds, and passes the pager's error on. */
int probe_layer(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
		uint32_t nr_queries);

typedef int probe_layer_fn(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
			   uint32_t nr_queries, void *context);

/* Every layer of a batched step, which it leaves open. After an error it has been aborted. */
int probe_forward(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		  probe_layer_fn *attend, void *context);
void probe_commit(struct shadow *const *shadows, uint32_t nr_shadows);

/* A whole batched step as an engine takes it, checking each layer. Aborted on error. */
int probe_step(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens);

/* Fails the test unless the length, the ids, every byte and each layer's attention are right. */
void probe_all(struct shadow *shadow);

#endif
