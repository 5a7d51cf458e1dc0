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
#include "pager/policy/influence.h"

/* These and the sinks stay on the first quantized rung or above. Together they fill a page. */
#define NR_RECENT 28
/* A plan frees this share of the target beyond need, so that the next is some way off. */
#define SLACK_SHARE 32
#define SPARE_SHARE 48
/* A price's bin is the upper bits of the float: 16 to an octave. */
#define BIN_SHIFT 19
#define NR_BINS (1u << (31 - BIN_SHIFT))

/* A code's squared error on a Gaussian of unit variance. */
static const float code_noise[KVP_NR_CODES] = { 0, 4e-5f, 0.0095f, 0.115f };
/* Eviction alone would be 1. But its errors, unlike noise, all pull one way. */
#define EVICTION_DISTORTION 5.0f

/* One table's ladder. Step n leads from rung n to the next; that from the last is eviction. */
struct steps {
	uint32_t nr_rungs; /* in use */
	uint32_t nr_steps;
	float token_bytes[KVP_MAX_RUNGS + 1];
	float prices[KVP_MAX_RUNGS]; /* for an influence of 1; they never fall */
};

static struct steps steps_of(const struct kvp_pass *pass, const struct kvp_table *table)
{
	const struct kvp_ladder *ladder = &pass->spec->ladder;
	float distortions[KVP_MAX_RUNGS + 1],
		logit_variance = fmaxf(fminf(table->ledger->spread.logits, 1e6f), 0.01f);
	struct steps steps = { 0 };

	for (; steps.nr_rungs < ladder->nr_rungs; steps.nr_rungs++) {
		uint8_t format = ladder->formats[steps.nr_rungs];
		enum kvp_code keys = kvp_format_keys(format), values = kvp_format_values(format);

		/* Two bits are for tokens that would otherwise go; a disk serves those better. */
		if (!pass->may_evict && kvp_max(keys, values) == KVP_CODE_INT2)
			break;
		distortions[steps.nr_rungs] =
			logit_variance * code_noise[keys] + code_noise[values];
		steps.token_bytes[steps.nr_rungs] =
			(float)kvp_page_cost(table, format) / (float)kvp_page_tokens(table);
	}
	distortions[steps.nr_rungs] = EVICTION_DISTORTION;
	steps.nr_steps = steps.nr_rungs - !pass->may_evict;
	/* Along the lower convex hull: a rung that is a bad bargain is passed in one go. */
	for (uint32_t step = 0; step < steps.nr_steps; step++) {
		steps.prices[step] = 1e-12f;
		for (uint32_t from = 0; from <= step; from++) {
			float least = INFINITY;

			for (uint32_t to = step + 1; to <= steps.nr_steps; to++)
				least = fminf(least, (distortions[to] - distortions[from]) /
							     fmaxf(steps.token_bytes[from] -
									   steps.token_bytes[to],
								   1e-3f));
			steps.prices[step] = fmaxf(steps.prices[step], least);
		}
	}
	return steps;
}

/* The lowest for protected tokens. */
static uint32_t safe_rung(const struct kvp_spec *spec)
{
	return spec->ladder.nr_rungs > 1;
}

/* What a token may do. */
struct token {
	uint8_t rung;
	bool is_protected;
	bool is_stuck; /* its page is frozen, or was refused a coarser format */
	bool is_frozen;
};

static struct token token_at(const struct kvp_pass *pass, const struct kvp_table *table,
			     uint64_t pick)
{
	uint32_t index = kvp_pick_slot(pick) / kvp_page_tokens(table),
		 position = kvp_pick_position(pick);
	struct token token = {
		.is_protected = position < KVP_NR_SINKS || position + NR_RECENT >= table->nr_tokens,
		.is_stuck = table->ledger->extras[index].owner_bits,
		.is_frozen = table->ledger->extras[index].owner_bits & KVP_PAGE_FROZEN,
	};

	while (pass->spec->ladder.formats[token.rung] != table->refs[index].format)
		token.rung++;
	return token;
}

static bool may_go(const struct kvp_pass *pass, struct token token)
{
	return pass->may_evict && !token.is_protected && !token.is_frozen;
}

static void add_offers(const struct kvp_pass *pass, const struct kvp_table *table,
		       double *bytes_by_price)
{
	uint32_t nr_picks = kvp_influence_forecast(pass, table);
	struct steps steps = steps_of(pass, table);

	for (uint32_t i = 0; i < nr_picks; i++) {
		struct token token = token_at(pass, table, pass->workspace->picks[i]);
		uint32_t end = token.is_protected ?
				       kvp_min(token.is_stuck ? 0 : safe_rung(pass->spec),
					       steps.nr_steps) :
				       steps.nr_steps;

		if (token.is_stuck && !may_go(pass, token))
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

/* With a page in every table for the tokens to come. */
static uint64_t footprint_with_tails(const struct kvp_seq *seq)
{
	uint64_t bytes = kvp_seq_full_footprint(seq);

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++)
		if (table->nr_slots % kvp_page_tokens(table) == 0)
			bytes += kvp_page_cost(table, table->format);
	return bytes;
}

uint64_t kvp_auto_floor(const struct kvp_seq *seq)
{
	uint64_t bytes = kvp_seq_bytes(seq->model) + seq->policy->len_bytes +
			 seq->token_capacity * sizeof(*seq->token_ids);
	uint64_t nr_pages = kvp_div_up(KVP_NR_SINKS + NR_RECENT, seq->model->page_tokens) + 1;

	for (const struct kvp_layer *layer = seq->model->layers;
	     layer < seq->model->layers + seq->model->nr_layers; layer++) {
		const struct kvp_table *table = &seq->tables[layer->first_stream];

		if (layer->appends)
			bytes += layer->nr_kv_heads *
				 (kvp_page_cost(table, table->format) +
				  nr_pages *
					  kvp_page_cost(table,
							seq->policy->spec.ladder.formats[safe_rung(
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
	uint64_t bytes = footprint_with_tails(seq), spare_bytes = 0;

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
	return !pass->round && pass->history->has_planned && safe_rung(pass->spec) &&
	       pass->history->span_tokens < pass->seq->model->page_tokens && pass->target_bytes &&
	       pass->target_bytes == kvp_ratio_bytes(pass->seq);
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
	return footprint_with_tails(seq) > kvp_max(pass->target_bytes, kvp_auto_floor(seq));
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
	/* A first round also drops what windows have left behind, which may be all that is needed.
	 */
	if (quantizes_new_pages(pass) || (!pass->round && seq->model->has_windows))
		return 0;
	wanted_bytes = kvp_excess(packed_footprint(seq) + slack_bytes, target_bytes);
	if (!wanted_bytes)
		return 0;
	memset(bytes_by_price, 0, sizeof(bytes_by_price));
	for (struct kvp_table *table = seq->tables; table < seq->tables + seq->model->nr_streams;
	     table++) {
		struct kvp_staging staging =
			kvp_staging_at(pass->workspace->staging, &table->ledger->layer->layout);
		int err = kvp_calibrate_stream(table, &staging);

		if (!err)
			err = kvp_influence_settle(pass, table);
		if (err)
			return err;
		add_offers(pass, table, bytes_by_price);
	}
	pass->price = clearing_price(bytes_by_price, (double)wanted_bytes);
	pass->history->has_planned = true;
	return 0;
}

/* One table's tokens on their way down its ladder. */
struct descent {
	struct kvp_pass *pass;
	struct kvp_table *table;
	struct steps steps;
	uint32_t nr_picks; /* that have not found their rung */
	uint8_t *wishes;
};

static uint64_t key_at(const struct descent *descent, uint32_t i, struct token token)
{
	const struct kvp_workspace *workspace = descent->pass->workspace;

	return kvp_rank_key(token.is_protected ? INFINITY : workspace->scores[i],
			    kvp_pick_position(workspace->picks[i]));
}

/* A page costs the same however full it is. What rounding adds in one head, it takes in the next.
 */
static uint32_t round_to_pages(const struct descent *descent, uint32_t rung, uint32_t nr_worthy,
			       uint32_t nr_protected, uint32_t nr_eligible)
{
	float token_bytes =
		fmaxf(descent->steps.token_bytes[rung] - descent->steps.token_bytes[rung + 1], 1);
	uint32_t page_tokens = kvp_page_tokens(descent->table), nr_kept;
	float lean =
		fminf(fmaxf((float)page_tokens / 2 - descent->pass->owed_bytes / token_bytes, 0),
		      (float)page_tokens - 1);

	if (nr_worthy == nr_eligible)
		return nr_eligible;
	nr_kept = (nr_worthy + (uint32_t)lean) / page_tokens * page_tokens;
	nr_kept = kvp_min(kvp_max(nr_kept, kvp_round_up(nr_protected, page_tokens)), nr_eligible);
	descent->pass->owed_bytes += ((float)nr_kept - (float)nr_worthy) * token_bytes;
	return nr_kept;
}

/* The least key among the tokens that stay on @rung. */
static uint64_t least_staying_key(const struct descent *descent, uint32_t rung)
{
	const struct kvp_workspace *workspace = descent->pass->workspace;
	uint32_t nr_eligible = 0, nr_worthy = 0, nr_protected = 0, nr_kept;
	float least_score;

	if (rung >= descent->steps.nr_steps)
		return 0;
	least_score = descent->pass->price / descent->steps.prices[rung];
	for (uint32_t i = 0; i < descent->nr_picks; i++) {
		struct token token = token_at(descent->pass, descent->table, workspace->picks[i]);
		bool must_stay = token.is_protected && rung >= safe_rung(descent->pass->spec);

		if (token.rung > rung)
			continue;
		workspace->keys[nr_eligible++] = key_at(descent, i, token);
		nr_protected += must_stay;
		nr_worthy += must_stay || workspace->scores[i] >= least_score;
	}
	nr_kept = round_to_pages(descent, rung, nr_worthy, nr_protected, nr_eligible);
	return nr_kept ? kvp_select(workspace->keys, nr_eligible, nr_eligible - nr_kept) :
			 UINT64_MAX;
}

static void fill_rung(struct descent *descent, uint32_t rung)
{
	const struct kvp_workspace *workspace = descent->pass->workspace;
	uint64_t least_key = least_staying_key(descent, rung);
	uint32_t nr_left = 0;

	for (uint32_t i = 0; i < descent->nr_picks; i++) {
		struct token token = token_at(descent->pass, descent->table, workspace->picks[i]);

		if (token.rung > rung || key_at(descent, i, token) < least_key) {
			workspace->picks[nr_left] = workspace->picks[i];
			workspace->scores[nr_left++] = workspace->scores[i];
		} else if (token.rung < rung) {
			descent->wishes[kvp_pick_slot(workspace->picks[i])] =
				descent->pass->spec->ladder.formats[rung];
		}
	}
	descent->nr_picks = nr_left;
}

static void settle_stuck(struct descent *descent)
{
	struct kvp_pass *pass = descent->pass;
	const struct kvp_workspace *workspace = pass->workspace;
	uint32_t nr_left = 0;

	for (uint32_t i = 0; i < descent->nr_picks; i++) {
		struct token token = token_at(pass, descent->table, workspace->picks[i]);

		if (!token.is_stuck) {
			workspace->picks[nr_left] = workspace->picks[i];
			workspace->scores[nr_left++] = workspace->scores[i];
		} else if (may_go(pass, token) &&
			   workspace->scores[i] *
					   descent->steps.prices[descent->steps.nr_steps - 1] <
				   pass->price) {
			kvp_pass_evict(pass, descent->table, kvp_pick_slot(workspace->picks[i]));
		}
	}
	descent->nr_picks = nr_left;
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
	struct descent descent = { .pass = pass, .table = table };

	if (!pass->price)
		return quantizes_new_pages(pass) && wish_new_pages(pass, table);
	descent.steps = steps_of(pass, table);
	descent.nr_picks = kvp_influence_forecast(pass, table);
	descent.wishes = kvp_pass_wishes(pass, table);
	settle_stuck(&descent);
	for (uint32_t rung = 0; rung < descent.steps.nr_rungs; rung++)
		fill_rung(&descent, rung);
	for (uint32_t i = 0; pass->may_evict && i < descent.nr_picks; i++)
		kvp_pass_evict(pass, table, kvp_pick_slot(pass->workspace->picks[i]));
	return true;
}
