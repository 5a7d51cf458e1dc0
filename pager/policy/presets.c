/* presets.c - the built-in policies, as compositions of shared parts. */
#include "pager/policy/parts.h"

#define EVICTS (KVP_POLICY_LOSSY | KVP_POLICY_EVICTS)
#define BUDGETED (EVICTS | KVP_POLICY_TAKES_BUDGET | KVP_POLICY_TAKES_RATIO)

#define RANKED(preset_name, preset_scorer, preset_defaults, ...) \
	{ \
		.name = (preset_name), .traits = BUDGETED, .defaults = (preset_defaults), \
		.scorer = (preset_scorer), .evict = kvp_evict_lowest, .wish = kvp_wish_uniform, \
		__VA_ARGS__ \
	}

/* The sinks and the recent tokens just fill a page. */
#define PROJECTED(preset_name) \
	{ \
		.name = (preset_name), \
		.traits = KVP_POLICY_LOSSY | KVP_POLICY_USES_ROPE | KVP_POLICY_PROJECTS, \
		.defaults = "projections=,recent=28,sinks=4" \
	}

#define ADAPTIVE "window=32,pool=max,width=7,stride=32,alpha=0.2"
#define PYRAMID "beta=20,schedule=paper"

static const struct kvp_preset presets[] = {
	{ .name = "exact", .defaults = "" },
	{
		.name = "auto",
		.traits = EVICTS | KVP_POLICY_TAKES_RATIO | KVP_POLICY_RECALLS,
		.defaults = "quant=int2,recall=auto,tolerance=0.028,hot=8192",
		.scorer = &kvp_scorer_influence,
		.prepare = kvp_auto_prepare,
		.wish = kvp_auto_wish,
		.may_lag = true,
		.is_auto = true,
	},
	{
		.name = "keep",
		.traits = KVP_POLICY_LOSSY,
		.defaults = "sinks=0",
		.wish = kvp_wish_uniform,
		.may_lag = true,
	},
	{
		.name = "streaming",
		.traits = BUDGETED | KVP_POLICY_USES_ROPE,
		.defaults = "sinks=4,positions=rank",
		.evict = kvp_evict_lowest,
		.wish = kvp_wish_uniform,
	},
	RANKED("h2o", &kvp_scorer_sum, "recent=half", ),
	RANKED("tova", &kvp_scorer_last, "recent=0", .scores_by_layer = true),
	RANKED("snapkv", &kvp_scorer_window, "window=32,pool=avg,width=5,stride=32", ),
	RANKED("pyramidkv", &kvp_scorer_window, "window=8,pool=max,width=7,stride=32," PYRAMID, ),
	RANKED("ada-snapkv", &kvp_scorer_window, ADAPTIVE, ),
	RANKED("ada-pyramid", &kvp_scorer_window, ADAPTIVE "," PYRAMID, ),
	RANKED("scissorhands", &kvp_scorer_hits, "window=400,recent=10,drop=0.5,growth=0.5", ),
	{
		.name = "cascade",
		.traits = BUDGETED | KVP_POLICY_USES_ROPE,
		.defaults = "sinks=64,rings=4,gamma=0.9999,positions=rank",
		.scorer = &kvp_scorer_cascade,
		.evict = kvp_evict_cascade,
		.wish = kvp_wish_uniform,
	},
	{
		.name = "fastgen",
		.traits = EVICTS | KVP_POLICY_NEEDS_CLASSES,
		.defaults = "recovery=0.95,heavy=0.3,local=0.3",
		.scorer = &kvp_scorer_recovery,
		.evict = kvp_evict_fastgen,
		.wish = kvp_wish_uniform,
	},
	{
		.name = "zipcache",
		.traits = KVP_POLICY_LOSSY,
		.defaults = "salient=0.6,probes=0.1,segment=160,quant=int4,residual=0,sinks=0",
		.scorer = &kvp_scorer_saliency,
		.wish = kvp_wish_salient,
		.scheme = KVP_SCHEME_RANGED,
	},
	{
		.name = "kivi",
		.traits = KVP_POLICY_LOSSY,
		.defaults = "quant=int2,residual=128",
		.wish = kvp_wish_kivi,
		.scheme = KVP_SCHEME_RANGED_32,
	},
	{
		.name = "quest",
		.traits = KVP_POLICY_LOSSY | KVP_POLICY_TAKES_RATIO | KVP_POLICY_RECALLS,
		.defaults = "budget=1024,dense=2",
		.evict = kvp_evict_full_pages,
		.always_recalls = true,
	},
	{
		.name = "pyramidinfer",
		.traits = EVICTS | KVP_POLICY_PRUNES,
		.defaults = "keep=0.9,decode=0.1,recent=0.2,every=1,window=32,sinks=4",
		.scorer = &kvp_scorer_pyramid,
		.evict = kvp_evict_pyramid,
		.wish = kvp_wish_uniform,
		.scores_by_layer = true,
	},
	PROJECTED("cskv"),
	PROJECTED("lorc"),
	RANKED("custom", NULL,
	       "scorer=,sinks=4,recent=32,window=32,pool=avg,width=1,stride=1,alpha=1,beta=1", ),
};

static const struct kvp_preset latents = { .name = "latents",
					   .traits = KVP_POLICY_LOSSY,
					   .wish = kvp_wish_all };

struct kvp_spec kvp_spec_for_latents(const struct kvp_spec *outer)
{
	struct kvp_spec spec = { .preset = &latents, .alpha = 1, .ladder = outer->ladder };

	spec.ladder.nr_rungs = outer->nr_latent_rungs;
	return spec;
}

const struct kvp_preset *kvp_preset(uint32_t index)
{
	return index < ARRAY_SIZE(presets) ? &presets[index] : NULL;
}

const char *kvp_policy_name(uint32_t index)
{
	return kvp_preset(index) ? kvp_preset(index)->name : NULL;
}
