/*
 * fastgen.c - give each head the cheapest of five nested rules that recovers its attention.
 *
 * Until a head is profiled, a slot has two sums for each query head: all the
 * attention it got, and the part from beyond the local window. Recovery follows
 * from those without a second pass. Afterwards one mean sum is enough.
 */
#include <math.h>

#include "pager/policy/parts.h"

/* A shorter prompt says too little about a head. */
#define MIN_PROFILE_TOKENS 32

enum rule {
	UNPROFILED,
	SPECIAL,
	PUNCTUATION,
	HEAVY,
	LOCAL,
	EVERYTHING
};

static uint32_t profile_words(const struct kvp_spec *spec, uint32_t group)
{
	(void)spec;
	return 2 * group;
}

static uint32_t local_window(const struct kvp_spec *spec, uint32_t prompt_tokens)
{
	return (uint32_t)(spec->local * (double)kvp_max(prompt_tokens, MIN_PROFILE_TOKENS));
}

static void observe(const struct kvp_sight *sight)
{
	const struct kvp_ledger *ledger = sight->table->ledger;
	uint32_t far_end = kvp_excess(sight->position + 1,
				      local_window(sight->spec, sight->history->span_end));
	/* A later layer that shares the stream may have more query heads. */
	size_t nr_rows = kvp_min(sight->nr_rows, ledger->nr_words / 2), pitch = ledger->nr_words;

	if (ledger->rule) {
		kvp_scorer_sum.observe(sight);
		return;
	}
	for (size_t row = 0; row < nr_rows; row++) {
		const float *weights = sight->weights + row * sight->nr_slots;
		float *sums = (float *)ledger->state + 2 * row;

		for (size_t slot = 0; slot < sight->nr_slots; slot++, sums += pitch) {
			float weight = kvp_weight(weights[slot]);

			sums[0] += weight;
			sums[1] += ledger->positions[slot] < far_end ? weight : 0;
		}
	}
}

static float mean_sum(const struct kvp_table *table, uint32_t slot)
{
	const float *sums = kvp_ledger_state(table->ledger, slot);
	uint32_t nr_rows = kvp_div_up(table->ledger->nr_words, 2);
	float total = 0;

	for (size_t row = 0; row < nr_rows; row++)
		total += sums[2 * row];
	return total / (float)nr_rows;
}

const struct kvp_scorer_ops kvp_scorer_recovery = { .observe = observe,
						    .nr_words = profile_words,
						    .score = mean_sum };

/* One head's tokens, and the least rank key among its heavy hitters. */
struct head {
	struct kvp_pass *pass;
	struct kvp_table *table;
	const uint64_t *picks;
	uint32_t nr_picks;
	uint64_t heavy_key;
};

static uint64_t key_of(const struct head *head, uint64_t pick)
{
	return kvp_rank_key(mean_sum(head->table, kvp_pick_slot(pick)), kvp_pick_position(pick));
}

static struct head survey(struct kvp_pass *pass, struct kvp_table *table)
{
	struct kvp_workspace *workspace = pass->workspace;
	struct head head = { pass, table, workspace->picks, kvp_pick_all(table, workspace->picks),
			     UINT64_MAX };
	uint32_t nr_heavy =
		kvp_min((uint64_t)(pass->spec->heavy * pass->seq->nr_tokens), head.nr_picks);

	for (uint32_t i = 0; i < head.nr_picks; i++)
		workspace->keys[i] = key_of(&head, head.picks[i]);
	if (nr_heavy)
		head.heavy_key =
			kvp_select(workspace->keys, head.nr_picks, head.nr_picks - nr_heavy);
	return head;
}

/* The first rule that keeps the token wherever the query is, or else EVERYTHING. */
static enum rule first_keeper(const struct head *head, uint64_t pick)
{
	const struct kvp_seq *seq = head->pass->seq;
	int32_t id = seq->token_ids ? seq->token_ids[kvp_pick_position(pick)] : KVP_TOKEN_UNKNOWN;
	uint8_t class = id >= 0 && (uint64_t)id < seq->model->nr_token_classes ?
				seq->model->token_classes[id] :
				KVP_TOKEN_ORDINARY;

	if (class != KVP_TOKEN_ORDINARY)
		return class == KVP_TOKEN_SPECIAL ? SPECIAL : PUNCTUATION;
	return key_of(head, pick) >= head->heavy_key ? HEAVY : EVERYTHING;
}

static enum rule cheapest_rule(const struct head *head, size_t row)
{
	const struct kvp_ledger *ledger = head->table->ledger;
	double gained[EVERYTHING + 1] = { 0 }, recovered = 0;
	enum rule rule = SPECIAL;

	for (uint32_t i = 0; i < head->nr_picks; i++) {
		const float *sums =
			(const float *)kvp_ledger_state(ledger, kvp_pick_slot(head->picks[i])) +
			2 * row;
		enum rule keeper = first_keeper(head, head->picks[i]);

		gained[keeper == EVERYTHING ? LOCAL : keeper] +=
			keeper == EVERYTHING ? sums[0] - sums[1] : sums[0];
	}
	while (rule < EVERYTHING &&
	       (recovered += gained[rule]) < head->pass->spec->recovery * ledger->nr_observed)
		rule++;
	return rule;
}

static void profile(struct kvp_pass *pass, struct kvp_table *table)
{
	struct kvp_ledger *ledger = table->ledger;
	struct head head = survey(pass, table);
	enum rule rule = ledger->nr_observed ? SPECIAL : EVERYTHING;

	for (size_t row = 0; row < ledger->nr_words / 2; row++)
		rule = kvp_max(rule, cheapest_rule(&head, row));
	for (uint32_t slot = 0; slot < kvp_ledger_slots(table); slot++)
		((float *)ledger->state)[slot] = mean_sum(table, slot);
	ledger->rule = rule;
	pass->history->local_window = local_window(
		pass->spec, kvp_max(pass->seq->nr_tokens, pass->history->expected_end));
	pthread_mutex_lock(&pass->seq->pager->lock);
	kvp_table_narrow(table, 1);
	pthread_mutex_unlock(&pass->seq->pager->lock);
}

static void apply_rule(struct kvp_pass *pass, struct kvp_table *table)
{
	enum rule rule = table->ledger->rule;
	uint32_t local_start =
		rule == LOCAL ? kvp_excess(pass->seq->nr_tokens, pass->history->local_window) :
				KVP_NO_TOKEN;
	struct head head = survey(pass, table);

	for (uint32_t i = 0; i < head.nr_picks; i++)
		if (kvp_pick_position(head.picks[i]) < local_start &&
		    first_keeper(&head, head.picks[i]) > rule)
			kvp_pass_evict(pass, table, kvp_pick_slot(head.picks[i]));
}

void kvp_evict_fastgen(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables)
{
	for (struct kvp_table *table = tables; table < tables + nr_tables; table++) {
		if (!table->ledger->rule && pass->seq->nr_tokens >= MIN_PROFILE_TOKENS)
			profile(pass, table);
		if (table->ledger->rule && table->ledger->rule != EVERYTHING)
			apply_rule(pass, table);
	}
}
