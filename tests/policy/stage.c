/* stage.c - the pager, model and script of one test, which end with it. */
#include "tests/policy/stage.h"

#include <math.h>
#include <stdio.h>

struct stage stage;

enum rig_kind stage_kind = RIG_CPU;

static bool is_adding_to_deferred;

const char *const evictors[NR_EVICTORS] = {
	"streaming:sinks=4",
	"h2o:sinks=0",
	"tova:recent=0",
	"snapkv:window=8,stride=8",
	"pyramidkv:beta=4,stride=8",
	"ada-snapkv:window=8,stride=8",
	"ada-pyramid:window=8,beta=4,stride=8",
	"scissorhands:window=24",
	"cascade:sinks=4",
	"custom:scorer=first-channel,recent=8",
};

static const char *const other_policies[NR_OTHER_POLICIES] = {
	"fastgen:recovery=0.5", "keep:quant=int4",	   "kivi:residual=32", "zipcache",
	"auto:ratio=3",		"quest:budget=64,dense=0",
};

struct policy_text stage_policy(int index, uint32_t budget)
{
	struct policy_text out;

	if (index < NR_EVICTORS)
		snprintf(out.text, sizeof(out.text), "%s,budget=%u", evictors[index], budget);
	else
		snprintf(out.text, sizeof(out.text), "%s", other_policies[index - NR_EVICTORS]);
	return out;
}

struct player stage_lossy_player(int index, uint32_t budget)
{
	return stage_player("%s", stage_policy(index, budget).text);
}

struct rig_model stage_model(uint32_t nr_layers)
{
	static const uint8_t classes[] = { KVP_TOKEN_ORDINARY, KVP_TOKEN_SPECIAL,
					   KVP_TOKEN_PUNCTUATION };
	struct rig_model model = rig_default_model();

	model.nr_layers = nr_layers;
	model.token_classes = classes;
	model.nr_token_classes = ARRAY_SIZE(classes);
	return model;
}

void stage_add_rope(struct rig_model *model, uint32_t nr_pairs, bool interleaved)
{
	static float frequencies[DIM / 2];

	for (uint32_t i = 0; i < nr_pairs; i++)
		frequencies[i] = powf(10000, -(float)i / (float)nr_pairs);
	for (uint32_t layer = 0; layer < model->nr_layers; layer++) {
		model->layers[layer].rope_frequencies = frequencies;
		model->layers[layer].nr_rope_pairs = nr_pairs;
		model->layers[layer].rope_interleaved = interleaved;
	}
}

static float first_channel(void *context, const struct kvp_arrival *arrival)
{
	(void)context;
	return arrival->key[0];
}

void stage_open_on(struct rig *rig, struct rig_model model, uint32_t nr_tokens)
{
	struct kvp_scorer scorer =
		KVP_INIT(kvp_scorer, .name = "first-channel", .first_score = first_channel);

	stage = (struct stage){ rig, model,
				.script = script_create(model.nr_layers, nr_tokens, 1) };
	rig_add_model(rig, &stage.model);
	require_ok(kvp_pager_add_scorer(rig->pager, &scorer));
}

void stage_open_with(struct rig_model model, uint32_t nr_tokens)
{
	stage_open_on(rig_open(stage_kind, 64 * MIB, RIG_NO_DISK), model, nr_tokens);
}

void stage_open(uint32_t nr_layers, uint32_t nr_tokens)
{
	stage_open_with(stage_model(nr_layers), nr_tokens);
}

static void close_stage(void)
{
	if (!stage.rig)
		return;
	rig_close(stage.rig);
	script_free(stage.script);
	stage = (struct stage){ 0 };
}

TCase *stage_case(Suite *suite, const char *name)
{
	is_adding_to_deferred = false;
	return rig_case(suite, name, close_stage);
}

static void enter_deferred(void)
{
	stage_kind = RIG_DEFERRED;
}

static void leave_deferred(void)
{
	close_stage();
	stage_kind = RIG_CPU;
}

TCase *stage_deferred_case(Suite *suite, const char *name)
{
	TCase *tcase = test_case(suite, name);

	is_adding_to_deferred = true;
	tcase_add_checked_fixture(tcase, enter_deferred, leave_deferred);
	return tcase;
}

void stage_add_cuda(const TTest *test, int first, int end)
{
	if (!is_adding_to_deferred)
		rig_add_cuda(test, first, end);
}
