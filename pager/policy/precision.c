/* precision.c - quantize tokens by their age. */
#include "pager/policy/parts.h"

uint32_t kvp_count_fresh(const struct kvp_table *table)
{
	uint32_t nr_fresh = 0;

	for (uint32_t i = 0; i < table->nr_pages; i++)
		nr_fresh += kvp_ledger_is_fresh(table, i) ? kvp_ledger_live(table, i) : 0;
	return nr_fresh;
}

uint32_t kvp_list_quantizable(const struct kvp_pass *pass, const struct kvp_table *table,
			      uint32_t nr_sinks)
{
	uint32_t end = kvp_excess(table->nr_tokens, pass->spec->residual), nr_picks = 0;
	uint32_t page_tokens = kvp_page_tokens(table);
	const uint32_t *positions = table->ledger->positions;

	for (uint32_t i = 0; i < table->nr_pages; i++)
		for (uint32_t slot = i * page_tokens;
		     kvp_ledger_is_fresh(table, i) && slot < (i + 1) * page_tokens; slot++)
			if (positions[slot] >= nr_sinks && positions[slot] < end)
				pass->workspace->picks[nr_picks++] =
					kvp_pick(positions[slot], slot);
	kvp_sort(pass->workspace->picks, pass->workspace->keys, nr_picks);
	return nr_picks;
}

/* Whole pages only: a part of one would have to be rewritten when the rest came. */
bool kvp_wish_uniform(struct kvp_pass *pass, struct kvp_table *table)
{
	uint32_t nr_sinks = kvp_max(pass->spec->sinks, KVP_NR_SINKS),
		 page_tokens = kvp_page_tokens(table), nr_picks;
	uint8_t format = kvp_spec_last_format(pass->spec), *wishes;

	if (format == table->format ||
	    kvp_count_fresh(table) < (uint64_t)nr_sinks + pass->spec->residual + page_tokens)
		return false;
	nr_picks = kvp_list_quantizable(pass, table, nr_sinks) / page_tokens * page_tokens;
	wishes = kvp_pass_wishes(pass, table);
	for (uint32_t i = 0; i < nr_picks; i++)
		wishes[kvp_pick_slot(pass->workspace->picks[i])] = format;
	return true;
}

/* For latents, which arrive in whole pages and have their sinks and recent tokens elsewhere. */
bool kvp_wish_all(struct kvp_pass *pass, struct kvp_table *table)
{
	uint32_t page_tokens = kvp_page_tokens(table);
	uint8_t *wishes;

	if (!kvp_count_fresh(table))
		return false;
	wishes = kvp_pass_wishes(pass, table);
	for (uint32_t i = 0; i < table->nr_pages; i++)
		if (kvp_ledger_is_fresh(table, i))
			memset(wishes + (size_t)i * page_tokens, kvp_spec_last_format(pass->spec),
			       page_tokens);
	return true;
}

/* KIVI codes keys when `residual` of them have gathered, and values once they are that old. */
static uint8_t kivi_format(const struct kvp_spec *spec, const struct kvp_table *table,
			   uint32_t position)
{
	uint32_t nr_tokens = table->nr_tokens, residual = kvp_max(spec->residual, 1);

	if (position < kvp_excess(nr_tokens, spec->residual))
		return kvp_spec_last_format(spec);
	if (position >= nr_tokens - nr_tokens % residual || !spec->kquant)
		return table->format;
	return spec->vquant ? spec->keys_only_format : kvp_spec_last_format(spec);
}

bool kvp_wish_kivi(struct kvp_pass *pass, struct kvp_table *table)
{
	uint32_t page_tokens = kvp_page_tokens(table);
	uint8_t *wishes = NULL;

	for (uint32_t i = 0; i < table->nr_pages; i++) {
		const struct kvp_page_ref *ref = &table->refs[i];
		size_t slot = (size_t)i * page_tokens;
		uint8_t format;

		if (table->ledger->extras[i].owner_bits ||
		    ref->format == kvp_spec_last_format(pass->spec) ||
		    (ref->format == table->format && ref->nr_tokens < page_tokens))
			continue;
		format = kivi_format(pass->spec, table,
				     table->ledger->positions[slot + ref->nr_tokens - 1] &
					     ~KVP_HOLE);
		if (format == ref->format || format == table->format)
			continue;
		if (!wishes)
			wishes = kvp_pass_wishes(pass, table);
		memset(wishes + slot, format, page_tokens);
	}
	return wishes;
}
