/*
 * auto.c - spend a sequence's bytes where they reduce error most.
 *
 * A token on a rung adds its influence times that rung's distortion to the
 * error. Each step down thus has a price: error added for each byte saved. One
 * limit on that price, across all layers and heads, gives the least error for
 * the bytes. A first pass over the tokens finds the limit; a second applies it.
 */
#include <math.h>

#include "pager/budget.h"
#include "pager/calibrate.h"
#include "pager/policy/descent.h"
#include "pager/policy/influence.h"

/* A plan frees this share of the target beyond need, so that the next is some way off. */
#define SLACK_SHARE 32
#define SPARE_SHARE 48
/* A price's bin is the upper bits of the float: 16 to an octave. */
#define BIN_SHIFT 19
#define NR_BINS (1u << (31 - BIN_SHIFT))

static void add_offers(const struct kvp_pass *pass, const struct kvp_table *table,
		       double *bytes_by_price)
{
	uint32_t nr_picks = kvp_influence_forecast(pass, table);
	struct kvp_steps_down steps = kvp_steps_down(pass, table);

	for (uint32_t i = 0; i < nr_picks; i++) {
		struct kvp_footing token = kvp_footing_of(pass, table, pass->workspace->picks[i]);
		uint32_t end = token.is_protected ?
				       kvp_min(token.is_stuck ? 0 : kvp_safe_rung(pass->spec),
					       steps.nr_steps) :
				       steps.nr_steps;

		if (token.is_stuck && !kvp_may_go(pass, token))
			continue;
		for (uint32_t step = token.rung; step < kvp_min(end, KVP_MAX_RUNGS); step++) {
			float price = pass->workspace->scores[i] *
				      steps.prices[token.is_stuck ? end - 1 : step];

			bytes_by_price[kvp_float_bits(price) >> BIN_SHIFT] +=
				steps.token_bytes[step] - steps.token_bytes[step + 1];
		}
	}
}

/* The limit below which the offers add up to @wanted_bytes. */
static float clearing_price(const double *bytes_by_price, double wanted_bytes)
{
	for (uint32_t bin = 0; bin < NR_BINS; bin++) {
		if (bytes_by_price[bin] >= wanted_bytes)
			return kvp_float_from_bits(
				(bin << BIN_SHIFT) +
				(uint32_t)(wanted_bytes / bytes_by_price[bin] * (1u << BIN_SHIFT)));
		wanted_bytes -= bytes_by_price[bin];
	}
	return INFINITY;
}

uint64_t kvp_auto_floor(const struct kvp_seq *seq)
{
	uint64_t bytes = kvp_fixed_bytes(seq);
	uint64_t nr_pages = kvp_div_up(KVP_NR_SINKS + KVP_NR_RECENT, seq->model->page_tokens) + 1;

	for (const struct kvp_layer *layer = seq->model->layers;
	     layer < seq->model->layers + seq->model->nr_layers; layer++) {
		const struct kvp_table *table = &seq->tables[layer->first_stream];

		if (layer->appends)
			bytes += layer->nr_kv_heads *
				 (kvp_page_cost(table, table->format) +
				  nr_pages * kvp_page_cost(
						     table,
						     seq->policy->spec.ladder.formats[kvp_safe_rung(
							     &seq->policy->spec)]) +
				  kvp_scales_bytes(&layer->layout, KVP_SCHEME_ROTATED));
	}
	return bytes;
}

/*
 * The footprint less the pages that repacking alone would free, but for the few that are
 * left to gather holes. After a repack has failed, this keeps a plan from evicting twice.
 */
static uint64_t packed_footprint(const struct kvp_seq *seq)
{
	const struct kvp_ladder *ladder = &seq->policy->spec.ladder;
	uint64_t bytes = kvp_footprint_with_tails(seq), spare_bytes = 0;

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++) {
		for (uint32_t rung = 0; rung < ladder->nr_rungs; rung++) {
			uint64_t nr_free_slots = 0;

			for (uint32_t i = 0; i < table->nr_pages; i++)
				if (table->refs[i].format == ladder->formats[rung] &&
				    !table->ledger->extras[i].owner_bits)
					nr_free_slots +=
						kvp_page_tokens(table) - kvp_ledger_live(table, i);
			spare_bytes += nr_free_slots / kvp_page_tokens(table) *
				       kvp_page_cost(table, ladder->formats[rung]);
		}
	}
	return bytes - kvp_excess(spare_bytes, bytes / SPARE_SHARE);
}

/* Between plans, which are costly, it is often enough to take each new page down one rung. */
static bool quantizes_new_pages(const struct kvp_pass *pass)
{
	return !pass->round && pass->history->has_planned && kvp_safe_rung(pass->spec) &&
	       pass->history->span_tokens < pass->seq->model->page_tokens && pass->target_bytes &&
	       pass->target_bytes == pass->ratio_bytes;
}

bool kvp_auto_needs_round(struct kvp_pass *pass)
{
	const struct kvp_seq *seq = pass->seq;

	pass->spare_share = pass->round < 2 ? SPARE_SHARE : 0;
	if (!pass->round && kvp_trims_windows(seq))
		return true;
	/* Without eviction one plan is all that can be done. */
	if (!pass->target_bytes || (!pass->may_evict && pass->round > seq->model->has_windows))
		return false;
	return kvp_footprint_with_tails(seq) > kvp_max(pass->target_bytes, kvp_auto_floor(seq));
}

/* A plan that lags makes do with the scales that there are, and with provisional distances. */
static int get_ready(const struct kvp_pass *pass, struct kvp_table *table)
{
	struct kvp_staging staging = kvp_pass_staging(pass, table);
	int err;

	if (pass->lags)
		return kvp_calibrate_by_mail(table);
	err = kvp_calibrate_stream(table, &staging);
	return err ? err : kvp_influence_settle(pass, table);
}

int kvp_auto_prepare(struct kvp_pass *pass)
{
	struct kvp_seq *seq = pass->seq;
	uint64_t target_bytes = kvp_max(pass->target_bytes, kvp_auto_floor(seq));
	/* Holes and rounding can swallow a small saving, so each further round asks for more. */
	uint64_t slack_bytes = target_bytes / SLACK_SHARE * kvp_max(kvp_excess(pass->round, 1), 1);
	double bytes_by_price[NR_BINS];
	uint64_t wanted_bytes;

	pass->price = 0;
	pass->owed_bytes = 0;
	/* A first round also drops what windows have left behind, which may be enough. */
	if (quantizes_new_pages(pass) || (!pass->round && seq->model->has_windows))
		return 0;
	wanted_bytes = kvp_excess(packed_footprint(seq) + slack_bytes, target_bytes);
	if (!wanted_bytes)
		return 0;
	memset(bytes_by_price, 0, sizeof(bytes_by_price));
	for (struct kvp_table *table = seq->tables; table < seq->tables + seq->model->nr_streams;
	     table++) {
		int err = get_ready(pass, table);

		if (err)
			return err;
		pass->postponed |= !table->ledger->scales;
		if (!pass->postponed)
			add_offers(pass, table, bytes_by_price);
	}
	if (pass->postponed)
		return 0;
	pass->price = clearing_price(bytes_by_price, (double)wanted_bytes);
	pass->history->has_planned = true;
	return 0;
}

static bool wish_new_pages(const struct kvp_pass *pass, const struct kvp_table *table)
{
	uint32_t page_tokens = kvp_page_tokens(table), last = table->nr_pages - 1;

	if (!table->nr_pages || !kvp_ledger_is_fresh(table, last) ||
	    table->refs[last].nr_tokens < page_tokens)
		return false;
	memset(kvp_pass_wishes(pass, table) + (size_t)last * page_tokens,
	       pass->spec->ladder.formats[1], page_tokens);
	return true;
}

bool kvp_auto_wish(struct kvp_pass *pass, struct kvp_table *table)
{
	if (!pass->price)
		return quantizes_new_pages(pass) && wish_new_pages(pass, table);
	kvp_descend(pass, table);
	return true;
}
