/*
 * engine.h - call the pager as an engine on a device does.
 *
 * These take host tensors with positive strides, as the pager's calls of the same
 * names do, and are no more than those calls if the model has no guest. Otherwise
 * each thread has a stream, on which it queues the inputs' arrival, the call, and
 * the inputs' destruction. Outputs start as garbage. Only a call that has outputs
 * waits, and then for that stream alone, so work that is out of order shows.
 */
#ifndef KVP_TESTS_SUPPORT_ENGINE_H
#define KVP_TESTS_SUPPORT_ENGINE_H

#include "tests/support/rig.h"

int engine_append(const struct rig_model *model, uint32_t layer,
		  const struct kvp_append_item *items, uint32_t nr_items);
int engine_attend(const struct rig_model *model, const struct kvp_attend_call *call,
		  struct kvp_attend_item *items, uint32_t nr_items);
/* @tensors are the keys and the values, whose data is NULL in a layer with a latent_dim. */
int engine_read(const struct rig_model *model, struct kvp_seq *seq, uint32_t layer, uint32_t first,
		uint32_t nr_tokens, const struct kvp_tensor tensors[2]);

/* This thread's stream, as kvp_seq_set_stream() takes it. */
void *engine_stream(const struct rig_model *model);
bool engine_is_emulated(const struct rig_model *model);

/* Reads device memory on that stream, and waits. */
void engine_download(const struct rig_model *model, void *to, const void *from, size_t len_bytes);

/* Queues a write to device memory on that stream. @from is consumed at once. */
void engine_send(const struct rig_model *model, void *to, const void *from, size_t len_bytes);

/* Destroys that stream, as the end of a thread does. The next call makes another. */
void engine_stop(void);

#endif
