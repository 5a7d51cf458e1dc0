/* soundness.c - judge a new page by its errors, and choose a better format if need be. */
#include "pager/soundness.h"

#include <float.h>
#include <math.h>

#include "base/order.h"

/* Relative errors, well above those of Gaussian channels: .008, .11 and .35 to .7. */
static const float error_limits[KVP_NR_CODES] = { 0, 0.05f, 0.3f, 0.9f };
/* In nats. Keys that are coded well can still be ruinous under very large queries. */
static const float logit_limits[KVP_NR_CODES] = { 0, 1.5f, 1.5f, 5 };

/*
 * Each token's error counts against its own size, so a huge one cannot hide
 * what it does to the others. A tiny one counts against the median.
 */
static bool side_is_sound(const float *energies, const float *errors, uint32_t nr_tokens,
			  float limit)
{
	uint64_t keys[KVP_LAYOUT_MAX_TOKENS];
	float least, sum = 0;

	for (uint32_t i = 0; i < nr_tokens; i++)
		keys[i] = kvp_float_bits(energies[i]);
	least = fmaxf(kvp_float_from_bits(kvp_select(keys, nr_tokens, nr_tokens / 2)), FLT_MIN);
	for (uint32_t i = 0; i < nr_tokens; i++)
		sum += errors[i] / (energies[i] > least ? energies[i] : least);
	return sum <= limit * limit * (float)nr_tokens;
}

bool kvp_page_is_sound(const struct kvp_recoder *recoder, const struct kvp_new_page *page,
		       const struct kvp_coding_error *errors)
{
	const struct kvp_spread *spread = &recoder->table->ledger->spread;
	enum kvp_code keys = kvp_format_keys(page->format),
		      values = kvp_format_values(page->format);
	float energies[KVP_LAYOUT_MAX_TOKENS], changes[KVP_LAYOUT_MAX_TOKENS];
	float given = recoder->ladder->max_error, key_error = 0;

	for (uint32_t i = 0; i < page->nr_picks; i++) {
		energies[i] = errors[i].key_energy;
		changes[i] = errors[i].key_error;
		key_error += changes[i] / (float)page->nr_picks;
	}
	if (keys &&
	    !side_is_sound(energies, changes, page->nr_picks, given ? given : error_limits[keys]))
		return false;
	if (keys && !given &&
	    key_error * spread->logits > logit_limits[keys] * logit_limits[keys] * spread->keys)
		return false;
	for (uint32_t i = 0; i < page->nr_picks; i++) {
		energies[i] = errors[i].value_energy;
		changes[i] = errors[i].value_error;
	}
	return !values || side_is_sound(energies, changes, page->nr_picks,
					given ? given : error_limits[values]);
}

static uint8_t fallback(const struct kvp_recoder *recoder, const struct kvp_new_page *page)
{
	uint8_t source =
		recoder->table->refs[kvp_pick_entry(recoder->table, page->picks[0])].format;
	const struct kvp_ladder *ladder = recoder->ladder;

	/* Keys that were coded ahead of their values cannot regain what they lost. */
	if (source != page->format && kvp_format_keys(source) && !kvp_format_values(source) &&
	    kvp_format_keys(source) == kvp_format_keys(page->format))
		return source;
	for (uint32_t rung = 1; rung < ladder->nr_rungs; rung++)
		if (ladder->formats[rung] == page->format)
			return ladder->formats[rung - 1];
	return ladder->formats[0];
}

void kvp_page_promote(const struct kvp_recoder *recoder, struct kvp_new_page *page)
{
	page->format = fallback(recoder, page);
	page->refused = page->promoted = true;
}
