/* descent.c - take one table's tokens down the ladder, as far as a price says. */
#include "pager/policy/descent.h"

#include <math.h>

#include "pager/policy/influence.h"

/* A code's squared error on a Gaussian of unit variance. */
static const float code_noise[KVP_NR_CODES] = { 0, 4e-5f, 0.0095f, 0.115f };
/* Eviction alone would be 1. But its errors, unlike noise, all pull one way. */
#define EVICTION_DISTORTION 5.0f

struct kvp_steps_down kvp_steps_down(const struct kvp_pass *pass, const struct kvp_table *table)
{
	const struct kvp_ladder *ladder = &pass->spec->ladder;
	float distortions[KVP_MAX_RUNGS + 1] = { 0 };
	float logit_variance = fmaxf(fminf(table->ledger->spread.logits, 1e6f), 0.01f);
	struct kvp_steps_down steps = { 0 };

	for (; steps.nr_rungs < ladder->nr_rungs; steps.nr_rungs++) {
		uint8_t format = ladder->formats[steps.nr_rungs];
		enum kvp_code keys = kvp_format_keys(format), values = kvp_format_values(format);

		/* Two bits are for tokens that would otherwise go; a disk serves those better. */
		if ((!pass->may_evict || pass->spec->recalls) &&
		    kvp_max(keys, values) == KVP_CODE_INT2)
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

/* One table's tokens on their way down its ladder. */
struct descent {
	struct kvp_pass *pass;
	struct kvp_table *table;
	struct kvp_steps_down steps;
	uint32_t nr_picks; /* that have not found their rung */
	uint8_t *wishes;
};

static uint64_t key_at(const struct descent *descent, uint32_t i, struct kvp_footing token)
{
	const struct kvp_workspace *workspace = descent->pass->workspace;

	return kvp_rank_key(token.is_protected ? INFINITY : workspace->scores[i],
			    kvp_pick_position(workspace->picks[i]));
}

/* A page costs the same however full. What rounding adds in one head, it takes in the next. */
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
		struct kvp_footing token =
			kvp_footing_of(descent->pass, descent->table, workspace->picks[i]);
		bool must_stay = token.is_protected && rung >= kvp_safe_rung(descent->pass->spec);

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
		struct kvp_footing token =
			kvp_footing_of(descent->pass, descent->table, workspace->picks[i]);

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
		struct kvp_footing token =
			kvp_footing_of(pass, descent->table, workspace->picks[i]);

		if (!token.is_stuck) {
			workspace->picks[nr_left] = workspace->picks[i];
			workspace->scores[nr_left++] = workspace->scores[i];
		} else if (kvp_may_go(pass, token) &&
			   workspace->scores[i] *
					   descent->steps.prices[descent->steps.nr_steps - 1] <
				   pass->price) {
			kvp_pass_evict(pass, descent->table, kvp_pick_slot(workspace->picks[i]));
		}
	}
	descent->nr_picks = nr_left;
}

void kvp_descend(struct kvp_pass *pass, struct kvp_table *table)
{
	struct descent descent = { .pass = pass, .table = table };

	descent.steps = kvp_steps_down(pass, table);
	descent.nr_picks = kvp_influence_forecast(pass, table);
	descent.wishes = kvp_pass_wishes(pass, table);
	settle_stuck(&descent);
	for (uint32_t rung = 0; rung < descent.steps.nr_rungs; rung++)
		fill_rung(&descent, rung);
	for (uint32_t i = 0; pass->may_evict && i < descent.nr_picks; i++)
		kvp_pass_evict(pass, table, kvp_pick_slot(pass->workspace->picks[i]));
}
