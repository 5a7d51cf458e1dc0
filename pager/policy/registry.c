/* registry.c - the scorers that a policy can name: the built-in ones, and the user's. */
#include "pager/policy/registry.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "pager/abi.h"
#include "pager/budget.h"
#include "pager/policy/parts.h"

struct entry {
	struct kvp_list link;
	struct kvp_scorer scorer;
	char name[KVP_SCORER_NAME_BYTES];
};

static const struct {
	const char *name;
	const struct kvp_scorer_ops *ops;
} built_in[] = {
	{ "sum", &kvp_scorer_sum },
	{ "window", &kvp_scorer_window },
	{ "last", &kvp_scorer_last },
	{ "hits", &kvp_scorer_hits },
};

static uint32_t user_first_observed(const struct kvp_seq *seq)
{
	const struct kvp_scorer *scorer = seq->policy->spec.user_scorer;

	if (!scorer->observe)
		return KVP_NO_TOKEN;
	return scorer->window ? kvp_excess(kvp_step_end(seq), scorer->window) : 0;
}

static void user_observe(const struct kvp_sight *sight)
{
	const struct kvp_seq *seq = sight->table->seq;
	const struct kvp_scorer *scorer = seq->policy->spec.user_scorer;
	const struct kvp_observation observation = {
		.size = sizeof(observation),
		.layer = sight->layer,
		.head = seq->model->streams[sight->table - seq->tables].head,
		.position = sight->position,
		.nr_rows = sight->nr_rows,
		.nr_slots = sight->nr_slots,
		.positions = sight->table->ledger->positions,
		.weights = sight->weights,
		.scores = sight->table->ledger->state,
	};

	scorer->observe(scorer->context, &observation);
}

static void user_arrive(struct kvp_table *table, uint32_t slot, const struct kvp_arrival *arrival)
{
	const struct kvp_scorer *scorer = table->seq->policy->spec.user_scorer;

	if (scorer->first_score)
		*(float *)kvp_ledger_state(table->ledger, slot) =
			scorer->first_score(scorer->context, arrival);
}

static const struct kvp_scorer_ops user_ops = {
	.first_observed = user_first_observed,
	.observe = user_observe,
	.arrive = user_arrive,
};

static bool look_up(struct kvp_pager *pager, const char *name, struct kvp_spec *spec)
{
	for (size_t i = 0; i < ARRAY_SIZE(built_in); i++) {
		if (!strcasecmp(name, built_in[i].name)) {
			spec->scorer = built_in[i].ops;
			return true;
		}
	}
	kvp_list_for_each(at, &pager->scorers) {
		const struct entry *entry = container_of(at, struct entry, link);

		if (!strcasecmp(name, entry->name)) {
			spec->scorer = &user_ops;
			spec->user_scorer = &entry->scorer;
			return true;
		}
	}
	return false;
}

int kvp_scorers_find(struct kvp_pager *pager, struct kvp_spec *spec)
{
	char names[KVP_MESSAGE_BYTES];
	size_t len = 0;

	if (look_up(pager, spec->scorer_name, spec))
		return 0;
	for (size_t i = 0; i < ARRAY_SIZE(built_in); i++)
		len += snprintf(names + len, sizeof(names) - len, ", %s", built_in[i].name);
	kvp_list_for_each(at, &pager->scorers)
		if (len < sizeof(names))
			len += snprintf(names + len, sizeof(names) - len, ", %s",
					container_of(at, struct entry, link)->name);
	return kvp_fail(-EINVAL, "unknown scorer \"%s\"; the choices are: %s", spec->scorer_name,
			names + 2);
}

static int check_scorer(const struct kvp_scorer *scorer)
{
	size_t len =
		scorer->name ? strspn(scorer->name, "abcdefghijklmnopqrstuvwxyz0123456789-_") : 0;

	if (!len || scorer->name[len] || len >= KVP_SCORER_NAME_BYTES)
		return kvp_fail(
			-EINVAL,
			"a scorer's name is 1 to %d lower-case letters, digits, '-' and '_'",
			KVP_SCORER_NAME_BYTES - 1);
	if (!scorer->first_score && !scorer->observe)
		return kvp_fail(-EINVAL, "the scorer \"%s\" has neither hook", scorer->name);
	return 0;
}

static int add_scorer(struct kvp_pager *pager, const struct kvp_scorer *scorer)
{
	struct kvp_demand demand = { .metadata_bytes = kvp_metadata_cost(sizeof(struct entry)) };
	struct kvp_spec found;
	struct entry *entry;
	int err = kvp_budget_admit(pager, &demand);

	if (err)
		return err;
	if (look_up(pager, scorer->name, &found))
		return kvp_fail(-EEXIST, "there is a scorer named \"%s\" already", scorer->name);
	entry = kvp_metadata_alloc(pager, sizeof(*entry));
	if (!entry)
		return -ENOMEM;
	snprintf(entry->name, sizeof(entry->name), "%s", scorer->name);
	entry->scorer = *scorer;
	entry->scorer.name = entry->name;
	kvp_list_add_tail(&pager->scorers, &entry->link);
	return 0;
}

int kvp_pager_add_scorer(struct kvp_pager *pager, const struct kvp_scorer *given)
{
	struct kvp_scorer scorer;
	int err = kvp_abi_import(&scorer, sizeof(scorer), given, "kvp_scorer");

	if (!err)
		err = check_scorer(&scorer);
	if (!err)
		err = kvp_pager_enter(pager);
	if (err)
		return err;
	err = add_scorer(pager, &scorer);
	kvp_pager_leave(pager);
	return err;
}

void kvp_scorers_destroy(struct kvp_pager *pager)
{
	kvp_list_for_each_safe(at, &pager->scorers)
		kvp_metadata_free(pager, container_of(at, struct entry, link),
				  sizeof(struct entry));
}
