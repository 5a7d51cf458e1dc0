/* solve.c - run problems on the backend under test, as the pager would. */
#include "tests/backend/problem.h"

#define STATE_ALIGN_BYTES 256

struct run {
	struct problem *const *problems;
	uint32_t nr_problems;
	const struct kvp_attn *attn;
	struct kvp_executor executor;
	struct kvp_order order;
	struct kvp_attn_unit units[MAX_BATCH];
	uint32_t next_pages[MAX_BATCH];
};

static void clear(const struct buffer *buffer, int byte)
{
	if (buffer->host)
		memset(buffer->host, byte, buffer->len_bytes);
	buffer_send(buffer);
}

static void prepare(struct problem *p)
{
	size_t nr_weights = (size_t)p->unit.nr_queries * p->attn->group * unit_slots(p);

	problem_describe(p);
	buffer_send(&p->table.frames);
	tensor_poison(&p->output);
	clear(&p->log_sum_exp, POISON);
	if (!p->nr_earlier) {
		clear(&p->page_mass, 0);
		clear(&p->token_mass, 0);
	}
	buffer_free(&p->weights);
	if (p->unit.keeps_weights)
		p->weights = buffer_make(IN_DMA, (nr_weights + 1) * sizeof(float));
	p->unit.weights = target.backend->host_memory ? NULL : p->weights.at;
}

/* A device's units share one block, as the pager's do, which lets their products be batched. */
static void get_states(struct run *run)
{
	size_t starts[MAX_BATCH + 1] = { 0 };
	void *state;

	for (uint32_t i = 0; i < run->nr_problems; i++) {
		size_t len_bytes = target.ops->state_bytes(run->attn, &run->units[i]);

		starts[i + 1] = starts[i] + len_bytes;
		if (!target.backend->host_memory)
			continue;
		state = aligned_alloc(64, len_bytes);
		require(state);
		run->units[i].state = memset(state, POISON, len_bytes);
	}
	if (target.backend->host_memory)
		return;
	require_ok(target.ops->scratch_alloc(target.backend, &run->order,
					     kvp_max(starts[run->nr_problems], STATE_ALIGN_BYTES),
					     &state));
	for (uint32_t i = 0; i < run->nr_problems; i++)
		run->units[i].state = (void *)((char *)state + starts[i]);
}

static void put_state(struct run *run, const struct problem *p, const struct kvp_attn_unit *unit)
{
	if (!target.backend->host_memory) {
		if (unit == run->units)
			target.ops->scratch_free(target.backend, &run->order, unit->state);
		return;
	}
	if (unit->keeps_weights)
		memcpy(p->weights.host, kvp_attn_weights(run->attn, unit, 0),
		       p->weights.len_bytes - sizeof(float));
	free(unit->state);
}

/* The last span takes in all that is left, stale or not. */
static struct kvp_refresh take_stale(struct table *table, const struct kvp_attn_piece *piece)
{
	struct kvp_refresh refresh = { &table->copy, .nr_entries = piece->unit->end_page };

	for (uint32_t page = piece->first_page; page < piece->first_page + piece->nr_pages;
	     page++) {
		uint32_t count = refresh.nr_stale;

		if (!table->stale[page])
			continue;
		table->stale[page] = false;
		if (!count || (count < KVP_MAX_SPANS && refresh.stale[count - 1].end < page))
			refresh.stale[refresh.nr_stale++].first = page;
		refresh.stale[refresh.nr_stale - 1].end = page + 1;
	}
	return refresh;
}

static struct kvp_attn_piece cut_piece(struct run *run, uint32_t index, uint32_t nr_pages)
{
	const struct problem *p = run->problems[index];
	uint32_t first = run->next_pages[index];
	size_t slot = (size_t)first * run->attn->layout.page_tokens;
	struct kvp_attn_piece piece = { &run->units[index], p->table.refs + first, first,
					.nr_pages = kvp_min(nr_pages, p->unit.end_page - first) };

	if (p->spec.edited) {
		piece.extras = p->table.extras + first;
		piece.positions = p->table.positions + slot;
		piece.shifts = run->attn->rope ? p->table.shifts + slot : NULL;
	}
	run->next_pages[index] += piece.nr_pages;
	return piece;
}

/* Returns whether any unit had pages left. */
static bool accumulate(struct run *run, uint32_t max_pages, uint64_t *state)
{
	struct kvp_attn_piece pieces[MAX_BATCH];
	struct kvp_refresh refreshes[MAX_BATCH];
	uint32_t count = 0;

	for (uint32_t i = 0; i < run->nr_problems; i++) {
		if (run->next_pages[i] == run->units[i].end_page)
			continue;
		pieces[count] = cut_piece(
			run, i,
			max_pages == WHOLE ? WHOLE : 1 + kvp_random_below(state, max_pages));
		refreshes[count] = take_stale(&run->problems[i]->table, &pieces[count]);
		count++;
	}
	expect_msg(!count || !target.ops->accumulate(
				     target.backend, &run->order, run->attn, &run->executor, pieces,
				     target.backend->host_memory ? NULL : refreshes, count),
		   "accumulate: %s", kvp_error_message());
	return count;
}

/* What is on the device must be there for the guest's stream, without a wait for the fence. */
static void collect(const struct run *run, const struct problem *p)
{
	problem_describe(p);
	if (!p->spec.on_device)
		target_wait(&run->order);
	tensor_fetch(&p->output);
	buffer_fetch(&p->log_sum_exp);
	buffer_fetch(&p->page_mass);
	buffer_fetch(&p->token_mass);
	target_wait(&run->order);
	buffer_fetch(&p->weights);
}

void solve(struct problem *const *problems, uint32_t nr_problems, uint32_t max_pages,
	   uint64_t *state)
{
	struct run run = { problems, nr_problems, problems[0]->attn,
			   .executor = { kvp_workers_run, NULL, 1 + kvp_random_below(state, 4) },
			   .order = target_order(problems[0]->spec.on_device) };
	struct kvp_workers *workers;

	require_ok(kvp_workers_create(run.executor.nr_threads, &workers));
	run.executor.context = workers;
	for (uint32_t i = 0; i < nr_problems; i++) {
		prepare(problems[i]);
		run.units[i] = problems[i]->unit;
		run.next_pages[i] = run.units[i].first_page;
	}
	get_states(&run);
	while (accumulate(&run, max_pages, state))
		continue;
	expect_msg(!target.ops->finish(target.backend, &run.order, run.attn, &run.executor,
				       run.units, nr_problems),
		   "finish: %s", kvp_error_message());
	for (uint32_t i = 0; i < nr_problems; i++)
		put_state(&run, problems[i], &run.units[i]);
	for (uint32_t i = 0; i < nr_problems; i++)
		collect(&run, problems[i]);
	kvp_workers_destroy(workers);
}
