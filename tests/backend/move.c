/* move.c - tokens between pages of any two formats, against the same move on the CPU. */
#include <math.h>

#include "kernels/floats.h"
#include "tests/backend/cases.h"
#include "tests/backend/tokens.h"

#define NR_SEEDS 4
#define NR_SOURCES 2
/* Of a token's energy: float's rounding in decoding it. */
#define NOISE 1e-11
/* Reported errors may be estimates. */
#define REPORT_TOLERANCE 0.02

/* Two pages are packed into one. */
struct packing {
	struct kvp_layout layout;
	struct kvp_scales *scales[2];
	struct kvp_move moves[NR_SOURCES];
	struct kvp_coding_error errors[KVP_LAYOUT_MAX_TOKENS];
};

/* One side of some tokens. */
struct side {
	const char *name;
	uint32_t dim;
	const float *before;
	const float *got;
	const float *on_cpu;
};

/* Leaves some slots out at both ends, and the rest in any order. */
static void choose_slots(struct packing *p, uint64_t *state)
{
	uint32_t size = p->layout.page_tokens;
	uint8_t to_slots[KVP_LAYOUT_MAX_TOKENS] = { 0 };
	bool shuffles = kvp_random_below(state, 2);

	for (uint32_t i = 0; i < size; i++) {
		uint32_t other = shuffles ? kvp_random_below(state, i + 1) : i;

		to_slots[i] = to_slots[other];
		to_slots[other] = i;
	}
	for (uint32_t m = 0, used = 0; m < NR_SOURCES; m++) {
		struct kvp_move *move = &p->moves[m];

		for (uint32_t slot = 0; slot < size && used + !m < size; slot++) {
			if (slot && kvp_random_below(state, 2))
				continue;
			move->from_slots[move->nr_tokens] = slot;
			move->to_slots[move->nr_tokens++] = to_slots[used++];
		}
	}
}

static void packing_init(struct packing *p, uint8_t from, uint8_t to, uint64_t *state)
{
	struct kvp_layout layout = random_layout(state);
	bool shares =
		kvp_format_scheme(from) == kvp_format_scheme(to) && kvp_random_below(state, 3);
	struct tokens tokens;

	layout.page_tokens = PICK(state, 16, 32, 32, kvp_min(layout.page_tokens, 64));
	tokens = tokens_random(layout, state);
	*p = (struct packing){ .layout = layout };
	p->scales[0] = tokens_fit(&tokens, kvp_format_scheme(from), NULL);
	p->scales[1] = tokens_fit(&tokens, kvp_format_scheme(to), NULL);
	for (int m = 0; m < NR_SOURCES; m++) {
		p->moves[m].from = tokens_encode(move_on_cpu, &tokens, from, p->scales[0], NULL);
		p->moves[m].to = m ? p->moves[0].to : page_make(&layout, to, p->scales[!shares]);
		p->moves[m].errors = p->errors;
		kvp_floats_scale(tokens.keys, tokens.keys, 0.9f,
				 layout.page_tokens * layout.key_dim);
		kvp_floats_scale(tokens.values, tokens.values, 0.9f,
				 layout.page_tokens * layout.value_dim);
	}
	choose_slots(p, state);
	tokens_free(&tokens);
	describe_layout(&layout, "from %s to %s, %s scales", format_name(from).text,
			format_name(to).text, shares ? "the same" : "other");
}

static void packing_destroy(struct packing *p)
{
	for (int m = 0; m < NR_SOURCES; m++)
		free(p->moves[m].from.data);
	free(p->moves[0].to.data);
	scales_free(p->scales[0]);
	scales_free(p->scales[1]);
}

/* @report and @cpu_report are an energy and an error. */
static void check_token(const struct side *side, size_t from_slot, size_t to_slot,
			const float report[2], const float cpu_report[2])
{
	const float *before = side->before + from_slot * side->dim;
	double energy = kvp_floats_dot(before, before, side->dim), noise = NOISE * energy;
	double error = distance(before, side->got + to_slot * side->dim, side->dim);
	double cpu_error = distance(before, side->on_cpu + to_slot * side->dim, side->dim);

	if (cpu_report[0] == 0 && energy != 0) {
		expect_msg(error == 0 && report[0] == 0 && report[1] == 0,
			   "the %s in slot %zu was not copied", side->name, to_slot);
		return;
	}
	expect_msg(error <= cpu_error * (1 + target.tolerance->coding) + noise,
		   "the %s in slot %zu has error %g, and %g on the CPU", side->name, to_slot, error,
		   cpu_error);
	expect_msg(fabs(report[0] - energy) <= target.tolerance->energy * energy,
		   "the %s in slot %zu reports energy %g of %g", side->name, to_slot, report[0],
		   energy);
	expect_msg(fabs(report[1] - error) <= REPORT_TOLERANCE * error + noise,
		   "the %s in slot %zu reports error %g of %g", side->name, to_slot, report[1],
		   error);
}

static void check_move(const struct packing *p, const struct kvp_move *move,
		       const struct kvp_move *cpu_move)
{
	struct tokens before = tokens_decode(move_on_cpu, p->layout, move->from);
	struct tokens got = tokens_decode(move_on_cpu, p->layout, move->to);
	struct tokens on_cpu = tokens_decode(move_on_cpu, p->layout, cpu_move->to);
	struct side keys = { "key", p->layout.key_dim, before.keys, got.keys, on_cpu.keys };
	struct side values = { "value", p->layout.value_dim, before.values, got.values,
			       on_cpu.values };

	for (uint32_t t = 0; t < move->nr_tokens; t++) {
		const struct kvp_coding_error *ours = &move->errors[move->to_slots[t]];
		const struct kvp_coding_error *cpu = &cpu_move->errors[move->to_slots[t]];

		check_token(&keys, move->from_slots[t], move->to_slots[t],
			    (float[]){ ours->key_energy, ours->key_error },
			    (float[]){ cpu->key_energy, cpu->key_error });
		check_token(&values, move->from_slots[t], move->to_slots[t],
			    (float[]){ ours->value_energy, ours->value_error },
			    (float[]){ cpu->value_energy, cpu->value_error });
	}
	tokens_free(&before);
	tokens_free(&got);
	tokens_free(&on_cpu);
}

/* Copying only the moved tokens out must give the same page: all else is still zero. */
static void check_rest_is_zero(const struct packing *p)
{
	struct kvp_coded_page page = p->moves[0].to;
	struct kvp_move moves[NR_SOURCES];
	struct kvp_coded_page again = page_make(&p->layout, page.format, page.scales);

	for (int m = 0; m < NR_SOURCES; m++) {
		moves[m] = (struct kvp_move){ page, again, .nr_tokens = p->moves[m].nr_tokens };
		memcpy(moves[m].from_slots, p->moves[m].to_slots, sizeof(moves[m].from_slots));
		memcpy(moves[m].to_slots, p->moves[m].to_slots, sizeof(moves[m].to_slots));
	}
	require(page.data);
	move_on_cpu(&p->layout, moves, NR_SOURCES);
	expect(!memcmp(page.data, again.data, kvp_coded_page_bytes(&p->layout, page.format)));
	free(again.data);
}

void check_recoding(uint8_t from, uint8_t to, uint64_t *state)
{
	struct kvp_coding_error cpu_errors[KVP_LAYOUT_MAX_TOKENS];
	struct kvp_move cpu_moves[NR_SOURCES];
	struct packing p;
	void *cpu_page;

	packing_init(&p, from, to, state);
	cpu_page = page_make(&p.layout, to, NULL).data;
	for (int m = 0; m < NR_SOURCES; m++) {
		cpu_moves[m] = p.moves[m];
		cpu_moves[m].to.data = cpu_page;
		cpu_moves[m].errors = cpu_errors;
	}
	move_on_cpu(&p.layout, cpu_moves, NR_SOURCES);
	move_on_target(&p.layout, p.moves, NR_SOURCES);
	for (int m = 0; m < NR_SOURCES; m++)
		check_move(&p, &p.moves[m], &cpu_moves[m]);
	check_rest_is_zero(&p);
	free(cpu_page);
	packing_destroy(&p);
}

START_TEST(test_every_format_is_coded_decoded_and_copied_as_on_the_cpu)
{
	uint64_t state = test_seed(_i);

	for (uint32_t i = _i; i < NR_FORMATS; i += NR_SEEDS) {
		check_recoding(random_type(&state), nth_format(i), &state);
		check_recoding(nth_format(i), random_type(&state), &state);
		check_recoding(nth_format(i), nth_format(i), &state);
	}
}
END_TEST

START_TEST(test_any_format_is_recoded_as_on_the_cpu)
{
	uint64_t state = test_seed(10 + _i);

	for (int i = 0; i < effort(40); i++) {
		uint8_t from = random_format(&state);

		check_recoding(from, random_format(&state), &state);
	}
}
END_TEST

/* More than one upload holds. Without errors, and several moves to each page. */
START_TEST(test_a_long_list_of_moves_packs_its_pages)
{
	enum {
		NR_MOVES = 300,
		PER_PAGE = 5
	};
	uint64_t state = test_seed(20);
	struct tokens tokens = tokens_random(kvp_layout_make(16, 16, 16), &state);
	const struct kvp_layout *layout = &tokens.layout;
	uint8_t format = nth_format(NR_FORMATS - 1);
	struct kvp_scales *scales = tokens_fit(&tokens, kvp_format_scheme(format), NULL);
	struct kvp_coded_page from = tokens_encode(move_on_cpu, &tokens, format, scales, NULL);
	struct kvp_move *moves = test_alloc(NR_MOVES, sizeof(*moves));

	for (int i = 0; i < NR_MOVES; i++)
		moves[i] = (struct kvp_move){ from,
					      i % PER_PAGE ? moves[i - 1].to :
							     page_make(layout, format, scales),
					      1,
					      { kvp_random_below(&state, 16) },
					      .to_slots = { i % PER_PAGE * 3 } };
	move_on_target(layout, moves, NR_MOVES);
	for (struct kvp_move *first = moves; first < moves + NR_MOVES; first += PER_PAGE) {
		void *got = first->to.data, *expected = page_make(layout, format, scales).data;

		for (int i = 0; i < PER_PAGE; i++)
			first[i].to.data = expected;
		move_on_cpu(layout, first, PER_PAGE);
		require(!memcmp(got, expected, kvp_coded_page_bytes(layout, format)));
		free(got);
		free(expected);
	}
	free(moves);
	free(from.data);
	scales_free(scales);
	tokens_free(&tokens);
}
END_TEST

/* Only the second of the three tiles' worth is whole and in order at both ends. */
static void check_widening(uint8_t format, uint64_t *state)
{
	struct tokens tokens = tokens_random(kvp_layout_make(48, 42, 35), state);
	const struct kvp_layout *layout = &tokens.layout;
	struct kvp_scales *scales = tokens_fit(&tokens, kvp_format_scheme(format), NULL);
	struct kvp_move all = { tokens_encode(move_on_cpu, &tokens, format, scales, NULL),
				page_make(layout, KVP_FORMAT_F32, NULL), .nr_tokens = 47 };
	struct kvp_move one = { all.from, page_make(layout, KVP_FORMAT_F32, NULL), .nr_tokens = 1 };

	describe_layout(layout, "from %s", format_name(format).text);
	for (uint32_t t = 0; t < 48; t++) {
		all.from_slots[t] = t == 9 ? 3 : t;
		all.to_slots[t] = (t + 16) % 48;
	}
	kvp_page_move(target.kernel, layout, &all);
	for (uint32_t t = 0; t < all.nr_tokens; t++) {
		one.from_slots[0] = all.from_slots[t];
		one.to_slots[0] = all.to_slots[t];
		kvp_page_move(target.kernel, layout, &one);
	}
	expect(!memcmp(all.to.data, one.to.data, kvp_page_bytes(layout, KVP_FORMAT_F32)));
	free(all.from.data);
	free(all.to.data);
	free(one.to.data);
	scales_free(scales);
	tokens_free(&tokens);
}

START_TEST(test_a_token_widens_alone_as_in_a_whole_tile)
{
	uint64_t state = test_seed(21);

	for (uint32_t i = 0; i < NR_FORMATS; i++)
		check_widening(nth_format(i), &state);
}
END_TEST

void add_widening_tests(struct group *group)
{
	add_test(group, test_a_token_widens_alone_as_in_a_whole_tile);
}

void add_move_tests(struct group *group)
{
	add_loop_test(group, test_every_format_is_coded_decoded_and_copied_as_on_the_cpu, NR_SEEDS);
	add_loop_test(group, test_any_format_is_recoded_as_on_the_cpu, NR_SEEDS);
	add_test(group, test_a_long_list_of_moves_packs_its_pages);
}
