/*
 * check.c - hold a solved problem against the double-precision reference.
 *
 * A GPU's products round their inputs by up to u of themselves. Mostly u is 2^-16: a
 * float goes in as two bf16 at worst, and tensor cores truncate their sums. A prefill
 * whose queries have the table's 16-bit type rounds its weights, and any tokens that it
 * decodes, to that type: u is 2^-11 in f16 and 2^-8 in bf16.
 *
 * The errors of a logit's terms add up like noise, to about 0.4 u L
 * for each rounded factor, where L = scale |query| |key| / sqrt(key_dim). An error
 * in a logit is a relative one in its weight, which is then rounded itself.
 *
 * With KVP_TEST_ERRORS set, each check prints the largest share of a bound that it met.
 */
#include <math.h>
#include <stdio.h>

#include "kernels/floats.h"
#include "tests/backend/problem.h"
#include "tests/support/reference.h"

/* In units of u L, and of u times the largest value. */
#define LOGIT_ROUNDINGS 2.5
#define VALUE_ROUNDINGS 1.0
/* The largest logit at which float's rounding stays within struct tolerance's figures. */
#define USUAL_LOGIT 8.0
#define MASS_FLOOR 1e-12

struct bounds {
	double output;
	double log_sum_exp;
	double weight; /* relative */
};

struct checker {
	const struct problem *p;
	double key_rounding; /* u */
	double value_rounding;
	double *mass; /* by slot, over all rows */
	double mass_bound;
	struct bounds worst;

	/* What the current query sees, one token after another. */
	struct tokens seen;
	uint32_t nr_seen;
	uint32_t *slots;
	double key_length; /* the largest */
	double value_size;
};

bool query_sees(const struct problem *p, uint32_t query, size_t slot)
{
	uint32_t page_tokens = p->attn->layout.page_tokens, page = slot / page_tokens;
	uint32_t position = p->table.positions[slot], last = p->unit.position + query;

	return page >= p->unit.first_page && slot % page_tokens < p->table.refs[page].nr_tokens &&
	       position <= last && position >= p->first_visible[query] &&
	       (!p->attn->window || last - position < p->attn->window);
}

static void gather(struct checker *c, uint32_t query)
{
	const struct problem *p = c->p;
	const struct kvp_layout *layout = &p->attn->layout;

	c->nr_seen = 0;
	c->key_length = c->value_size = 0;
	for (size_t slot = 0; slot < (size_t)p->unit.end_page * layout->page_tokens; slot++) {
		const float *key = p->table.keys + slot * layout->key_dim;
		const float *value = p->table.values + slot * layout->value_dim;

		if (!query_sees(p, query, slot))
			continue;
		memcpy(c->seen.keys + (size_t)c->nr_seen * layout->key_dim, key,
		       layout->key_dim * sizeof(float));
		memcpy(c->seen.values + (size_t)c->nr_seen * layout->value_dim, value,
		       layout->value_dim * sizeof(float));
		c->slots[c->nr_seen++] = slot;
		if (c->value_rounding == 0)
			continue;
		c->key_length =
			fmax(c->key_length, sqrtf(kvp_floats_dot(key, key, layout->key_dim)));
		for (uint32_t d = 0; d < layout->value_dim; d++)
			c->value_size = fmax(c->value_size, fabsf(value[d]));
	}
}

static void find_rounding(struct checker *c)
{
	const struct kvp_attn_unit *unit = &c->p->unit;
	uint32_t min_rows = target.tolerance->narrow_rows;

	c->key_rounding = c->value_rounding = target.tolerance->rounding;
	if (!min_rows || unit->type == KVP_FORMAT_F32 || unit->nr_queries == 1 ||
	    unit->nr_lanes > 1 || unit->nr_queries * c->p->attn->group < min_rows ||
	    unit->queries.format != unit->type)
		return;
	c->value_rounding = reference_half_step(unit->type);
	if (unit->format != unit->type)
		c->key_rounding = c->value_rounding;
}

static struct bounds bounds_of(const struct checker *c, const float *query)
{
	const struct tolerance *tolerance = target.tolerance;
	const struct problem *p = c->p;
	uint32_t dim = p->attn->layout.key_dim;
	double edited = p->spec.edited ? tolerance->edited : 0;
	double growth = fmax(1, p->attn->scale * sqrt(dim) / (USUAL_LOGIT / 2));
	double logit = LOGIT_ROUNDINGS * c->key_rounding * p->attn->scale * c->key_length *
		       sqrt((double)kvp_floats_dot(query, query, dim) / dim);
	double exact = tolerance->output * growth + edited;

	return (struct bounds){
		.output = exact * p->spec.value_gain +
			  (logit + VALUE_ROUNDINGS * c->value_rounding) * c->value_size,
		.log_sum_exp = exact + logit,
		.weight = fmax(tolerance->mass * growth, edited) + 2 * logit,
	};
}

/* Whether @got is within @bound, of which it keeps the @worst share. */
static bool is_near(double got, double expected, double bound, double *worst)
{
	if (got == expected)
		return true;
	*worst = fmax(*worst, fabs(got - expected) / bound);
	return fabs(got - expected) <= bound;
}

static void check_weights(struct checker *c, size_t row, const double *expected, double bound)
{
	size_t nr_slots = unit_slots(c->p);
	size_t first = (size_t)c->p->unit.first_page * c->p->attn->layout.page_tokens;
	const float *weights = (float *)c->p->weights.host + row * nr_slots;

	for (uint32_t slot = 0, i = 0; slot < nr_slots; slot++) {
		double weight = i < c->nr_seen && c->slots[i] == first + slot ? expected[i++] : 0;

		expect_msg(is_near(weights[slot], weight, bound * weight, &c->worst.weight),
			   "row %zu: slot %u has weight %g, expected %g", row, slot, weights[slot],
			   weight);
	}
}

static void check_output(struct checker *c, uint32_t query, uint32_t head, const double *expected,
			 double bound)
{
	const struct tensor *output = &c->p->output;
	double rounding = reference_half_step(output->host.format);
	float got[KVP_LAYOUT_MAX_DIM];

	tensor_read(output, query, head, got);
	for (uint32_t d = 0; d < output->dim; d++)
		expect_msg(is_near(got[d], expected[d], bound + rounding * fabs(expected[d]),
				   &c->worst.output),
			   "query %u, head %u, dimension %u: got %.8g, expected %.8g within %.2g",
			   query, head, d, got[d], expected[d], bound);
}

static void check_row(struct checker *c, uint32_t query, uint32_t head)
{
	const struct problem *p = c->p;
	double expected[KVP_LAYOUT_MAX_DIM], *weights = test_alloc(c->nr_seen, sizeof(*weights));
	float query_row[KVP_LAYOUT_MAX_DIM];
	struct reference_row row = {
		.query = query_row,
		.keys = c->seen.keys,
		.values = c->seen.values,
		.key_dim = p->attn->layout.key_dim,
		.value_dim = p->attn->layout.value_dim,
		.end = c->nr_seen,
		.scale = p->attn->scale,
		.softcap = p->attn->softcap,
		.sink_logit = p->unit.sink_logits ? &p->sink_logits[head] : NULL,
	};
	struct bounds bounds;
	double log_sum;

	tensor_read(&p->queries, query, head, query_row);
	bounds = bounds_of(c, query_row);
	log_sum = reference_solve(&row, expected, weights);
	if (p->unit.log_sum_exp) {
		float got =
			((float *)p->log_sum_exp.host)[query * p->unit.log_sum_exp_pitch + head];

		expect_msg(is_near(got, log_sum, bounds.log_sum_exp, &c->worst.log_sum_exp),
			   "query %u, head %u: log-sum-exp is %.8g, expected %.8g within %.2g",
			   query, head, got, log_sum, bounds.log_sum_exp);
	}
	check_output(c, query, head, expected, bounds.output);
	if (p->unit.keeps_weights)
		check_weights(c, (size_t)query * p->attn->group + head, weights, bounds.weight);
	for (uint32_t i = 0; i < c->nr_seen; i++)
		c->mass[c->slots[i]] += weights[i];
	c->mass_bound = fmax(c->mass_bound, bounds.weight);
	free(weights);
}

static void check_masses(struct checker *c, const struct buffer *masses, uint32_t slots_each)
{
	const float *got = masses->host;

	for (size_t i = 0; i < masses->len_bytes / sizeof(float); i++) {
		double expected = 0;

		for (size_t slot = i * slots_each; slot < (i + 1) * slots_each; slot++)
			expected += c->mass[slot] * (1 + c->p->nr_earlier);
		expect_msg(is_near(got[i], expected, MASS_FLOOR + c->mass_bound * expected,
				   &c->worst.weight),
			   "%s %zu has mass %g, expected %g", slots_each > 1 ? "page" : "token", i,
			   got[i], expected);
	}
}

static void check_guards(const struct problem *p, uint32_t query)
{
	size_t pitch = p->unit.log_sum_exp_pitch, group = p->attn->group;

	expect(!p->log_sum_exp.host ||
	       is_poison((float *)p->log_sum_exp.host + query * pitch + group,
			 (pitch - group) * sizeof(float)));
	expect(!p->weights.host ||
	       is_poison((char *)p->weights.host + p->weights.len_bytes - sizeof(float),
			 sizeof(float)));
}

void check_queries(const struct problem *p, uint32_t first, uint32_t end)
{
	struct kvp_layout all = p->attn->layout;
	struct checker c = { .p = p };

	problem_describe(p);
	all.page_tokens *= p->unit.end_page;
	c.seen = tokens_make(all);
	c.slots = test_alloc(all.page_tokens, sizeof(*c.slots));
	c.mass = test_alloc(all.page_tokens, sizeof(*c.mass));
	find_rounding(&c);
	for (uint32_t query = first; query < end; query++) {
		gather(&c, query);
		for (uint32_t head = 0; head < p->attn->group; head++)
			check_row(&c, query, head);
		check_guards(p, query);
	}
	if (end - first == p->unit.nr_queries) {
		check_masses(&c, &p->page_mass, p->attn->layout.page_tokens);
		check_masses(&c, &p->token_mass, 1);
	}
	if (getenv("KVP_TEST_ERRORS"))
		fprintf(stderr, "output %.3f, log-sum-exp %.3f, weight %.3f of the bound [%s]\n",
			c.worst.output, c.worst.log_sum_exp, c.worst.weight, target.case_text);
	tokens_free(&c.seen);
	free(c.slots);
	free(c.mass);
}
