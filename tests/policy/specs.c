/* specs.c - policy strings: what is refused, with which help, and what a valid one implies. */
#include "tests/policy/cases.h"

/* pyramidinfer, cskv and lorc, which suit only some models. */
#define NR_MODEL_POLICIES 3

START_TEST(test_unknown_policy_is_refused_with_every_name)
{
	uint32_t count = 0;

	for (; kvp_policy_name(count); count++)
		require_error(kvp_policy_check("lucky:budget=5"), -EINVAL, kvp_policy_name(count));
	/* A new policy must join the tables of the stage, or have tests of its own. */
	ck_assert_uint_eq(count, 1 + NR_LOSSY_POLICIES + NR_MODEL_POLICIES);
}
END_TEST

static const struct {
	const char *policy;
	const char *help;
} refusals[] = {
	{ "", "exact" },
	{ "snap", "snapkv" },
	{ "exact:quant=int4", "exact" },
	{ "snapkv:widht=5", "width" },
	{ "snapkv:alpha=0.5", "stride" },
	{ "kivi:budget=64", "residual" },
	{ "auto:budget=64", "ratio" },
	{ "auto:recall=maybe", "off" },
	{ "auto:tolerance=-0.1", "tolerance" },
	{ "auto:tolerance=2", "tolerance" },
	{ "auto:tolerance=nan", "tolerance" },
	{ "auto:tolerance=2e0", "tolerance" },
	{ "auto:tolerance=1e-", "tolerance" },
	{ "auto:tolerance=1e-0.5", "tolerance" },
	{ "auto:hot=15e-1", "hot" },
	{ "auto:hot=1.5", "hot" },
	{ "auto:recall=off,tolerance=0.1", "recall=off" },
	{ "auto:hot=64,recall=off", "recall=off" },
	{ "auto:dense=1", "tolerance" },
	{ "h2o:recall=on", "budget" },
	{ "quest:budget=0", "budget" },
	{ "quest:quant=int4", "dense" },
	{ "quest:tolerance=0.1", "dense" },
	{ "snapkv:pool=median", "max" },
	{ "keep:quant=int3", "int4" },
	{ "keep:kquant=f16", "int8" },
	{ "keep:quant=int4,scales=token", "rotated" },
	{ "streaming:positions=new", "original" },
	{ "pyramidkv:schedule=linear", "kvpress" },
	{ "h2o:budget", "budget" },
	{ "h2o:budget=", "budget" },
	{ "h2o:budget=0", "budget" },
	{ "h2o:budget=-5", "budget" },
	{ "h2o:budget=6.5", "budget" },
	{ "h2o:budget=64x", "budget" },
	{ "h2o:budget=99999999999999999999", "budget" },
	{ "h2o:budget=64,budget=32", "budget" },
	{ "h2o:budget=64,ratio=4", "ratio" },
	{ "h2o:ratio=0.5", "ratio" },
	{ "h2o:ratio=nan", "ratio" },
	{ "h2o:ratio=inf", "ratio" },
	{ "streaming:budget=4,sinks=8", "budget" },
	{ "snapkv:budget=16,window=32", "budget" },
	{ "ada-snapkv:alpha=1.5", "alpha" },
	{ "fastgen:recovery=2", "recovery" },
	{ "cascade:rings=0", "rings" },
	{ "custom:budget=64", "scorer" },
	{ "pyramidinfer:recent=32", "recent" },
	{ "pyramidinfer:keep=1.5", "keep" },
	{ "pyramidinfer:every=0", "every" },
	{ "pyramidinfer:budget=64", "decode" },
	{ "h2o:recent=0.2", "recent" },
	{ "cskv:projections=file,recent=half", "needs a budget" },
};

START_TEST(test_bad_parameters_are_refused_with_the_choices)
{
	struct kvp_seq *seq;

	stage_open(1, 0);
	for (size_t i = 0; i < ARRAY_SIZE(refusals); i++) {
		struct kvp_seq_options options =
			KVP_INIT(kvp_seq_options, .policy = refusals[i].policy);
		int err = kvp_policy_check(options.policy);

		require_msg(err == -EINVAL && strstr(kvp_last_error(), refusals[i].help),
			    "\"%s\" gave %d: %s", options.policy, err, err ? kvp_last_error() : "");
		require_error(kvp_seq_create(stage.model.handle, &options, &seq), -EINVAL,
			      refusals[i].help);
	}
}
END_TEST

START_TEST(test_traits_say_what_a_policy_may_do)
{
	const uint32_t evictor = KVP_POLICY_LOSSY | KVP_POLICY_EVICTS | KVP_POLICY_TAKES_BUDGET |
				 KVP_POLICY_TAKES_RATIO;
	const struct {
		const char *policy;
		uint32_t traits;
	} cases[] = {
		{ "exact", 0 },
		{ "keep:quant=int4", KVP_POLICY_LOSSY },
		{ "kivi", KVP_POLICY_LOSSY },
		{ "zipcache", KVP_POLICY_LOSSY },
		{ "auto", (evictor & ~KVP_POLICY_TAKES_BUDGET) | KVP_POLICY_RECALLS },
		{ "auto:tolerance=1e-05,hot=2.5E+3",
		  (evictor & ~KVP_POLICY_TAKES_BUDGET) | KVP_POLICY_RECALLS },
		{ "auto:recall=off", evictor & ~KVP_POLICY_TAKES_BUDGET },
		{ "quest", KVP_POLICY_LOSSY | KVP_POLICY_TAKES_RATIO | KVP_POLICY_RECALLS },
		{ "fastgen", KVP_POLICY_LOSSY | KVP_POLICY_EVICTS | KVP_POLICY_NEEDS_CLASSES },
		{ "pyramidinfer", KVP_POLICY_LOSSY | KVP_POLICY_EVICTS | KVP_POLICY_PRUNES },
		{ "cskv:projections=a",
		  KVP_POLICY_LOSSY | KVP_POLICY_USES_ROPE | KVP_POLICY_PROJECTS },
		{ "h2o", evictor },
		{ "streaming", evictor | KVP_POLICY_USES_ROPE },
		{ "cascade:positions=original", evictor },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		uint32_t traits;

		require_ok(kvp_policy_traits(cases[i].policy, &traits));
		require_msg(traits == cases[i].traits, "%s has traits %#x", cases[i].policy,
			    traits);
	}
}
END_TEST

START_TEST(test_only_the_queries_that_a_policy_needs_are_asked_for)
{
	static const struct {
		const char *policy;
		uint32_t nr_queries;
	} cases[] = { { "exact", 0 },	{ "streaming", 0 },	 { "kivi", 0 }, { "tova", 1 },
		      { "snapkv", 32 }, { "scissorhands", 400 }, { "h2o", 500 } };

	stage_open(1, 0);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct player player = stage_player("%s", cases[i].policy);
		uint32_t nr_queries;

		require_ok(kvp_step_begin(player.seq, 500, NULL));
		require_ok(kvp_step_observed_queries(player.seq, &nr_queries));
		require_msg(nr_queries == cases[i].nr_queries, "%s observes %u", cases[i].policy,
			    nr_queries);
		kvp_seq_free(player.seq);
	}
}
END_TEST

void add_spec_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_unknown_policy_is_refused_with_every_name);
	tcase_add_test(tcase, test_bad_parameters_are_refused_with_the_choices);
	tcase_add_test(tcase, test_traits_say_what_a_policy_may_do);
	tcase_add_test(tcase, test_only_the_queries_that_a_policy_needs_are_asked_for);
}
