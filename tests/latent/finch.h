/*
 * finch.h - a small model of GoldFinch's shape, with seeded random weights.
 *
 * Its recurrent layers have no cache. What they make of a token is stored once, at a sixteenth
 * of its width, and every attention layer makes its keys and values from that and the token's id.
 */
#ifndef KVP_TESTS_LATENT_FINCH_H
#define KVP_TESTS_LATENT_FINCH_H

#include "tests/support/rig.h"

#define FINCH_WIDTH 64
#define FINCH_LATENT_DIM (FINCH_WIDTH / 16)
#define FINCH_VOCABULARY 61
#define FINCH_MAX_TOKENS 256

struct finch;

/* Describes its attention layers. */
struct rig_model finch_model(uint32_t nr_layers);

/* One sequence. Without @seq it keeps every layer's keys and values, and attends by itself. */
struct finch *finch_create(const struct rig_model *model, struct kvp_seq *seq);
void finch_free(struct finch *finch);

/* One step. As in GoldFinch's prefill, only the last token goes through the attention layers. */
void finch_forward(struct finch *finch, const int32_t *ids, uint32_t nr_tokens,
		   float logits[FINCH_VOCABULARY]);

#endif
