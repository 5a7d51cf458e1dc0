/* problem.c - a unit's queries, options and outputs. */
#include "tests/backend/problem.h"

#include <math.h>

#include "tests/support/reference.h"

static struct kvp_rope *random_rope(uint32_t key_dim, uint64_t *state)
{
	uint32_t nr_pairs = key_dim / PICK(state, 2, 2, 5);
	struct kvp_rope *rope = test_alloc(kvp_rope_bytes(nr_pairs) - 1, 1);
	float *frequencies = random_floats(state, nr_pairs, 1, KVP_FORMAT_F32);

	kvp_rope_init(rope, frequencies, nr_pairs, kvp_random_below(state, 2));
	free(frequencies);
	return rope;
}

struct kvp_attn attn_make(struct kvp_layout layout, uint32_t group, bool edited, uint64_t *state)
{
	struct kvp_attn attn = { layout, group, .scale = 1 / sqrtf((float)layout.key_dim) };

	attn.softcap = (float)PICK(state, 0, 0, 0, 0, 2, 50);
	if (edited) {
		attn.window = PICK(state, 0, 0, 1 + kvp_random_below(state, 400));
		attn.rope = kvp_random_below(state, 3) ? NULL : random_rope(layout.key_dim, state);
	} else {
		attn.window = PICK(state, 0, 0, 0, 0, 1, 32, 1 + kvp_random_below(state, 300));
		attn.scale *= (float)PICK(state, 1, 1, 4);
		attn.layout.state_values = layout.value_pitch * PICK(state, 1, 1, 2);
	}
	return attn;
}

void attn_free(struct kvp_attn *attn)
{
	free((void *)attn->rope);
}

static void make_rows(struct problem *p, uint64_t *state)
{
	const struct kvp_layout *layout = &p->attn->layout;
	enum kvp_format type = p->unit.type;
	struct tensor shape = { .rows.on_device = p->spec.on_device,
				.nr_tokens = p->spec.nr_queries,
				.nr_heads = p->attn->group,
				.dim = layout->key_dim };
	bool in_range = p->spec.key_gain == 1 && p->spec.value_gain == 1;
	enum kvp_format other = in_range ? random_type(state) : KVP_FORMAT_F32;
	float *values;

	shape.rows.format = PICK(state, KVP_FORMAT_F32, type, type, other);
	values = random_floats(state, (size_t)shape.nr_tokens * shape.nr_heads * shape.dim,
			       (p->spec.edited ? 3.0f : 2.0f) / p->spec.key_gain, KVP_FORMAT_F32);
	p->queries = tensor_make(shape, state);
	tensor_fill(&p->queries, values);
	free(values);
	shape.rows.format = PICK(state, KVP_FORMAT_F32, KVP_FORMAT_F32, type, other);
	shape.dim = layout->value_dim;
	p->output = tensor_make(shape, state);
	p->unit.queries = p->queries.rows;
	p->unit.output = p->output.rows;
}

static void choose_visible(struct problem *p, uint64_t *state)
{
	struct kvp_attn_unit *unit = &p->unit;

	p->first_visible = test_alloc(unit->nr_queries - 1, sizeof(*p->first_visible));
	if (!kvp_random_below(state, 4)) {
		/* Some lie beyond the query, which then sees nothing. */
		for (uint32_t q = 0; q < unit->nr_queries; q++)
			p->first_visible[q] =
				kvp_random_below(state, unit->position + unit->nr_queries + 1);
		unit->first_visible = p->first_visible;
	}
	if (!kvp_random_below(state, 4)) {
		reference_fill(p->sink_logits, p->attn->group, kvp_random(state), 6,
			       KVP_FORMAT_F32);
		unit->sink_logits = p->sink_logits;
	}
}

static float *make_floats(struct buffer *buffer, enum place place, size_t count)
{
	*buffer = buffer_make(place, count * sizeof(float));
	return buffer->at;
}

static void choose_reports(struct problem *p, uint64_t *state)
{
	struct kvp_attn_unit *unit = &p->unit;
	enum place place = caller_place(p->spec.on_device);

	unit->log_sum_exp_pitch = p->attn->group * PICK(state, 1, 1, 3);
	if (kvp_random_below(state, 8))
		unit->log_sum_exp = make_floats(&p->log_sum_exp, place,
						(size_t)unit->nr_queries * unit->log_sum_exp_pitch);
	if (p->spec.edited) {
		unit->keeps_weights = kvp_random_below(state, 4);
		return;
	}
	if (kvp_random_below(state, 2))
		unit->page_mass = make_floats(&p->page_mass, place, unit->end_page);
	if (kvp_random_below(state, 2))
		unit->token_mass = make_floats(&p->token_mass, place, p->spec.nr_slots);
}

struct problem *problem_make(const struct kvp_attn *attn, struct spec spec, uint64_t *state)
{
	struct problem *p = test_alloc(0, sizeof(*p));
	struct kvp_attn_unit *unit = &p->unit;

	spec.key_gain = spec.key_gain ? spec.key_gain : 1;
	spec.value_gain = spec.value_gain ? spec.value_gain : 1;
	p->attn = attn;
	p->spec = spec;
	unit->nr_queries = spec.nr_queries;
	unit->position =
		spec.edited ? 100 + kvp_random_below(state, 600) : spec.nr_slots - spec.nr_queries;
	unit->end_page = kvp_div_up(spec.nr_slots, attn->layout.page_tokens);
	/* A unit of an edited table may thus have no pages. */
	unit->first_page = kvp_min(PICK(state, 0, 0, 0, 1), unit->end_page - !spec.edited);
	unit->format = spec.edited ? 0 : spec.format;
	unit->type = spec.format ? kvp_format_type(spec.format) : random_type(state);
	table_init(p, state);
	make_rows(p, state);
	choose_visible(p, state);
	choose_reports(p, state);
	unit->nr_lanes = target.ops->lanes(attn, unit, PICK(state, 1, 2, 3, 8));
	return p;
}

void problem_free(struct problem *p)
{
	table_destroy(p);
	buffer_free(&p->queries.buffer);
	buffer_free(&p->output.buffer);
	buffer_free(&p->log_sum_exp);
	buffer_free(&p->page_mass);
	buffer_free(&p->token_mass);
	buffer_free(&p->weights);
	free(p->first_visible);
	free(p);
}

static const char *flag(bool is_set, const char *text)
{
	return is_set ? text : "";
}

void problem_describe(const struct problem *p)
{
	const struct kvp_attn_unit *unit = &p->unit;
	const struct kvp_attn *attn = p->attn;

	describe_layout(
		&attn->layout,
		"group %u, window %u, scale %g, softcap %g, %u queries at %u, pages %u to %u, "
		"%u lanes, %s %s, type %s, %s queries, %s output, gains %g and %g%s%s%s%s%s%s%s",
		attn->group, attn->window, attn->scale, attn->softcap, unit->nr_queries,
		unit->position, unit->first_page, unit->end_page, unit->nr_lanes,
		p->spec.edited ? "edited" : "plain",
		p->spec.format ? format_name(p->spec.format).text : "mixture",
		type_name(unit->type), type_name(unit->queries.format),
		type_name(unit->output.format), p->spec.key_gain, p->spec.value_gain,
		flag(p->spec.on_device, ", on_device"),
		flag(p->spec.edited && attn->rope, ", shifts"),
		flag(unit->first_visible, ", first_visible"), flag(unit->sink_logits, ", sinks"),
		flag(unit->page_mass, ", page_mass"), flag(unit->token_mass, ", token_mass"),
		flag(unit->keeps_weights, ", keeps_weights"));
}
