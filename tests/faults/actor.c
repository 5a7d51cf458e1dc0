/* actor.c - seeded random operations on the scene's pager, each checked against shadows. */
#include "tests/faults/actor.h"

#include <pthread.h>

#include "pager/seq.h"
#include "tests/blocks/client.h"
#include "tests/blocks/recount.h"

#define NR_ROLES 3
#define MAX_ACTORS 4
#define MAX_GROWTH 150
#define NR_KEYS 4
/* Prompts are the paths of a binary tree. An id names its whole path, and is no shadow's own. */
#define NR_PROMPTS 4
#define BRANCH_TOKENS 70
#define PROMPT_TOKENS 1024
#define PROMPT_ID_BIT (1 << 30)

struct actor {
	const struct troupe *troupe;
	struct shadow *roles[NR_ROLES];
	uint64_t state;
	pthread_t thread;
	uint64_t first_key;
	uint32_t versions[NR_KEYS]; /* a value that has been ended leaves an unused one */
	struct tally tally;
	uint32_t nr_steps;
	uint32_t nr_value_hits;
	uint32_t nr_refusals;
};

static int32_t prompts[NR_PROMPTS][PROMPT_TOKENS];

static uint32_t below(struct actor *actor, uint32_t bound)
{
	return kvp_random_below(&actor->state, bound);
}

static bool is_alone(const struct actor *actor)
{
	return actor->troupe->nr_actors == 1;
}

/* Room may always be refused. */
static bool succeeds(struct actor *actor, int err)
{
	const bool has_failed_io = actor->troupe->fault == FAULT_IO && inject_has_struck();
	const bool was_refused = actor->troupe->fault == FAULT_RESOURCE && inject_has_struck();

	require_msg(!err || err == -ENOMEM || (err == -EIO && has_failed_io) ||
			    (err == -EMFILE && was_refused) ||
			    (err == -ENOSPC && (has_failed_io || actor->troupe->may_fill_disk)),
		    "%d: %s", err, kvp_error_message());
	actor->nr_refusals += err != 0;
	return !err;
}

static void replace(struct shadow **role, struct shadow *successor)
{
	if (*role) {
		verify_tokens(*role);
		shadow_free(*role);
	}
	*role = successor;
}

static void publish(struct actor *actor, uint32_t role)
{
	const struct shadow *shadow = actor->roles[role];
	uint32_t nr_published;

	if (!shadow->seq->lineage)
		return;
	require_ok(kvp_seq_publish(shadow->seq, below(actor, 4) ? UINT32_MAX : below(actor, 200),
				   below(actor, 8) % 6 % 3, &nr_published));
	require(nr_published <= shadow->nr_tokens);
}

static void grow(struct actor *actor, uint32_t role)
{
	struct shadow *shadow = actor->roles[role];
	const uint32_t start = shadow->nr_tokens;

	/* Even where windows are trimmed, the latest step can be taken back. */
	if (succeeds(actor, shadow_grow(shadow, 1 + below(actor, MAX_GROWTH))) &&
	    !below(actor, 5) && !verify_may_forget(shadow))
		require_ok(shadow_truncate(shadow, start + below(actor, 2)));
}

static struct shadow *create(struct actor *actor)
{
	const struct troupe *troupe = actor->troupe;
	const char *policy = troupe->policies[below(actor, troupe->nr_policies)];
	struct kvp_seq_options options =
		KVP_INIT(kvp_seq_options, .policy = policy,
			 .flags = below(actor, 4) ? 0 : KVP_SEQ_TRIM_WINDOWS);
	struct shadow *shadow = test_alloc(0, sizeof(*shadow));
	struct policy_name name;

	if (!*policy || *policy == ',') {
		name = fixture_policy(projections, policy);
		options.policy = name.text;
	}
	*shadow = (struct shadow){ .model = &scene.model, .ids = test_alloc(0, sizeof(int32_t)) };
	if (succeeds(actor, kvp_seq_create(scene.model.handle, &options, &shadow->seq)))
		return shadow;
	shadow_free(shadow);
	return NULL;
}

static void restart(struct actor *actor, uint32_t role)
{
	struct kvp_namespace *space = actor->troupe->space;
	const uint32_t length = 1 + below(actor, actor->troupe->max_length / 2);
	struct shadow *shadow = create(actor);

	if (!shadow)
		return;
	replace(&actor->roles[role], shadow);
	if (space && succeeds(actor, kvp_seq_set_namespace(shadow->seq, space))) {
		shadow->script = prompts[below(actor, NR_PROMPTS)];
		require_ok(shadow_match(shadow, length));
	}
	if (succeeds(actor, shadow_grow(shadow, length - shadow->nr_tokens)))
		publish(actor, role);
	/* With ids that never come again, what was taken back cannot pass for what replaced it. */
	shadow->script = NULL;
}

static void end_step(struct actor *actor, struct shadow *shadow)
{
	const uint32_t ending = below(actor, 8), start = shadow->nr_tokens;
	const uint32_t nr_tokens = shadow->step_tokens;

	if (!ending) {
		shadow_abort(shadow);
		return;
	}
	require_ok((ending == 1 ? kvp_step_commit_deferred : kvp_step_commit)(shadow->seq));
	shadow_set_length(shadow, start + nr_tokens);
	actor->nr_steps++;
	if (ending == 1 || (ending == 2 && !verify_may_forget(shadow)))
		require_ok(shadow_truncate(shadow, start + below(actor, nr_tokens + 1)));
	if (ending == 1 && below(actor, 2))
		succeeds(actor, kvp_seq_compress(shadow->seq));
}

static int attend_in_manner(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
			    uint32_t nr_queries, void *manner)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);

	return manner_attend(shadows, nr_shadows, call, nr_queries, manner, verify_item);
}

/* Sharp attention makes recall skip pages. The slack for latents is that of the usual scale. */
static struct manner random_manner(struct actor *actor, uint32_t first, uint32_t nr_roles)
{
	struct manner manner = { .sharpness = 3, .tally = actor->tally };

	for (uint32_t role = first; role < first + nr_roles; role++)
		manner.sharpness = actor->roles[role]->seq->latent ? 0 : manner.sharpness;
	manner.softcap = below(actor, 4) ? 0 : 15;
	manner.has_sinks = !below(actor, 4);
	manner.first_visible = below(actor, 4) ? 0 : below(actor, actor->troupe->max_length / 3);
	return manner;
}

static void take_step(struct actor *actor, uint32_t first)
{
	const uint32_t nr_roles = 1 + below(actor, NR_ROLES - first);
	const uint32_t nr_tokens = 1 + below(actor, below(actor, 4) ? 2 : 30);
	struct manner manner = random_manner(actor, first, nr_roles);

	if (!succeeds(actor, probe_forward(actor->roles + first, nr_roles, nr_tokens,
					   attend_in_manner, &manner)))
		return;
	if (is_alone(actor))
		validate_pager(scene.rig->pager);
	for (uint32_t role = first; role < first + nr_roles; role++)
		end_step(actor, actor->roles[role]);
	actor->tally = manner.tally;
}

/* Between steps, another thread's need for room may compress a sequence before it is checked. */
static void attend(struct actor *actor, uint32_t role)
{
	const struct shadow *shadow = actor->roles[role];
	struct manner manner = random_manner(actor, role, 1);

	if (shadow->nr_tokens && (is_alone(actor) || !shadow->seq->policy))
		succeeds(actor, attend_in_manner(&actor->roles[role], 1, 0, 1, &manner));
}

static void fork_role(struct actor *actor, uint32_t role)
{
	struct shadow *child;

	if (succeeds(actor, shadow_fork(actor->roles[role], &child)))
		replace(&actor->roles[below(actor, NR_ROLES)], child);
}

static void truncate_role(struct actor *actor, uint32_t role)
{
	struct shadow *shadow = actor->roles[role];
	int err = shadow_truncate(shadow, below(actor, shadow->nr_tokens + 1));

	require_msg(!err || (err == -ERANGE && (verify_may_forget(shadow) ||
						(shadow->seq->flags & KVP_SEQ_TRIM_WINDOWS))),
		    "%d: %s", err, kvp_error_message());
}

static void advise(struct actor *actor, uint32_t role)
{
	succeeds(actor,
		 kvp_seq_advise(actor->roles[role]->seq, KVP_ADVICE_WILLNEED + below(actor, 3)));
}

static void expect_prompt(struct actor *actor, uint32_t role)
{
	const struct shadow *shadow = actor->roles[role];

	require_ok(
		kvp_seq_expect_prompt(shadow->seq, shadow->nr_tokens + below(actor, MAX_GROWTH)));
}

static void pin_or_unpin(struct actor *actor, uint32_t role)
{
	if (below(actor, 5) < 2)
		succeeds(actor, kvp_seq_pin(actor->roles[role]->seq));
	else
		kvp_seq_unpin(actor->roles[role]->seq);
}

static void change_budget(struct actor *actor, uint32_t role)
{
	const uint32_t *kib = actor->troupe->budget_kib;

	(void)role;
	if (kib[0])
		succeeds(actor,
			 rig_set_budget(scene.rig, (kib[0] + below(actor, kib[1] - kib[0])) * KIB));
}

static uint64_t value_bytes(uint64_t key, uint32_t version)
{
	return 1 + kvp_mix64(key << 32 | version) % (version % 2 ? 600 : 40000);
}

/* Each key is one actor's alone, so a get gives its latest put or a miss. */
static void use_value(struct actor *actor)
{
	const uint32_t index = below(actor, NR_KEYS), choice = below(actor, 8);
	const enum kvp_block_op op = !choice	? KVP_BLOCK_DELETE :
				     choice < 4 ? KVP_BLOCK_PUT :
						  KVP_BLOCK_GET;
	const uint64_t key = actor->first_key + index;
	const uint32_t version = actor->versions[index] + (op != KVP_BLOCK_GET);
	struct parcel *parcel =
		parcel_create(actor->troupe->space, op, key, 1, value_bytes(key, version));

	parcel_fill(parcel, op == KVP_BLOCK_PUT ? version : ~version);
	parcel->batch.flags = below(actor, 4) ? 0 : KVP_BLOCKS_DIRECT;
	if (succeeds(actor, kvp_blocks_run(&parcel->batch))) {
		const int status = parcel->batch.items->status;

		actor->versions[index] = version;
		if (op == KVP_BLOCK_GET)
			actor->nr_value_hits += parcel_check(parcel, version);
		else
			require_msg(!status || (op == KVP_BLOCK_PUT &&
						(status == -ENOMEM || status == -ENOSPC)),
				    "operation %d gave %d", op, status);
	}
	parcel_free(parcel);
}

static void use_values(struct actor *actor, uint32_t role)
{
	(void)role;
	for (uint32_t i = 0; i < 2 * NR_KEYS; i++)
		use_value(actor);
}

static void disturb_cache(struct actor *actor, uint32_t role)
{
	struct kvp_pager *pager = scene.rig->pager;
	const uint32_t choice = below(actor, 4);

	(void)role;
	if (!choice) {
		require_ok(kvp_namespace_invalidate(actor->troupe->space));
		for (uint32_t i = 0; i < NR_KEYS; i++)
			actor->versions[i]++;
	} else if (choice == 1 || !is_alone(actor)) {
		succeeds(actor, kvp_pager_flush(pager));
	} else if (rig_stats(scene.rig).store_size_bytes) {
		succeeds(actor, kvp_pager_close_store(pager));
		/* If that fails it stays closed, for it would miss what is put meanwhile. */
		inject_stop();
		succeeds(actor, kvp_pager_open_store(pager));
	}
}

static const struct operation {
	void (*run)(struct actor *actor, uint32_t role);
	uint32_t weight;
	bool needs_space;
} operations[] = {
	{ restart, 8, false },	     { take_step, 32, false },	  { grow, 14, false },
	{ fork_role, 8, false },     { truncate_role, 9, false }, { attend, 4, false },
	{ advise, 10, false },	     { expect_prompt, 3, false }, { pin_or_unpin, 7, false },
	{ change_budget, 5, false }, { restart, 8, true },	  { publish, 6, true },
	{ use_values, 12, true },    { disturb_cache, 4, true },
};

static uint32_t weight_of(const struct actor *actor, const struct operation *operation)
{
	return operation->needs_space && !actor->troupe->space ? 0 : operation->weight;
}

static void operate(struct actor *actor)
{
	const struct operation *operation = operations;
	const uint32_t role = below(actor, NR_ROLES);
	uint32_t choice = 0;

	for (size_t i = 0; i < ARRAY_SIZE(operations); i++)
		choice += weight_of(actor, &operations[i]);
	for (choice = below(actor, choice); choice >= weight_of(actor, operation); operation++)
		choice -= weight_of(actor, operation);
	(actor->roles[role]->nr_tokens > actor->troupe->max_length ? restart :
								     operation->run)(actor, role);
}

static void *act(void *arg)
{
	struct actor *actor = arg;

	for (uint32_t role = 1; role < NR_ROLES; role++)
		restart(actor, role);
	for (uint32_t i = 0; i < actor->troupe->nr_operations; i++) {
		if (actor->troupe->fault && below(actor, 2))
			inject_start(actor->troupe->fault, 1 + below(actor, 1 << below(actor, 7)),
				     below(actor, 2));
		operate(actor);
		if (!is_alone(actor))
			continue;
		inject_stop();
		verify_await_faults();
		validate_pager(scene.rig->pager);
		if (actor->troupe->space)
			recount_values(scene.rig->pager);
	}
	for (uint32_t role = 0; role < NR_ROLES; role++)
		replace(&actor->roles[role], NULL);
	return NULL;
}

static void write_prompts(void)
{
	for (uint32_t path = 0; path < NR_PROMPTS; path++)
		for (uint32_t at = 0; at < PROMPT_TOKENS; at++)
			prompts[path][at] = (int32_t)(PROMPT_ID_BIT |
						      path % (1 << at / BRANCH_TOKENS) << 16 | at);
}

void troupe_play(struct troupe *troupe)
{
	struct actor actors[MAX_ACTORS];
	struct kvp_stats stats;

	require(troupe->nr_actors <= MAX_ACTORS && troupe->max_length <= PROMPT_TOKENS);
	write_prompts();
	for (uint32_t i = 0; i < troupe->nr_actors; i++) {
		actors[i] = (struct actor){ troupe, .state = test_seed(troupe->first_seed + (int)i),
					    .first_key = i * NR_KEYS };
		for (uint32_t role = 0; role < NR_ROLES; role++)
			require_ok(shadow_fork(troupe->prompt, &actors[i].roles[role]));
	}
	for (struct actor *actor = actors; actor < actors + troupe->nr_actors; actor++)
		require(!pthread_create(&actor->thread, NULL, act, actor));
	for (struct actor *actor = actors; actor < actors + troupe->nr_actors; actor++) {
		require(!pthread_join(actor->thread, NULL));
		troupe->tally.nr_recalled += actor->tally.nr_recalled;
		troupe->tally.nr_skipped += actor->tally.nr_skipped;
		troupe->nr_steps += actor->nr_steps;
		troupe->nr_refusals += actor->nr_refusals;
		troupe->nr_value_hits += actor->nr_value_hits;
	}
	replace(&troupe->prompt, NULL);
	validate_pager(scene.rig->pager);
	settle_pager(scene.rig->pager);
	stats = rig_stats(scene.rig);
	ck_assert_uint_eq(stats.pinned_bytes + stats.logical_bytes + stats.sequences, 0);
}
