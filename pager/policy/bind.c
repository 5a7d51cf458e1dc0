/* bind.c - fit a parsed policy to a model. */
#include "pager/policy/parts.h"
#include "pager/policy/registry.h"

/* bf16 has f32's range, so no value that the model can produce overflows it. */
static enum kvp_format append_type(const struct kvp_spec *spec, const struct kvp_model *model)
{
	if (model->format != KVP_FORMAT_F32)
		return model->format;
	if (spec->quant == KVP_QUANT_F16)
		return KVP_FORMAT_F16;
	/* Its codes are only how far it may go. Until there is pressure, it loses nothing. */
	if (spec->preset->is_auto)
		return (spec->ratio && (spec->tolerance || !spec->recalls)) ||
				       spec->quant == KVP_QUANT_BF16 ?
			       KVP_FORMAT_BF16 :
			       KVP_FORMAT_F32;
	return spec->quant || spec->kquant || spec->vquant || spec->ratio ? KVP_FORMAT_BF16 :
									    KVP_FORMAT_F32;
}

static void add_rung(struct kvp_spec *spec, enum kvp_code keys, enum kvp_code values)
{
	enum kvp_scheme scheme =
		spec->scales == KVP_SCALES_CHANNEL ? KVP_SCHEME_RANGED_32 : spec->preset->scheme;
	uint8_t format = kvp_format_make(spec->ladder.formats[0], keys, values, scheme);

	if (format != kvp_spec_last_format(spec))
		spec->ladder.formats[spec->ladder.nr_rungs++] = format;
}

static enum kvp_code coarser(enum kvp_code code)
{
	return code && code < KVP_CODE_INT2 ? code + 1 : code;
}

static void build_ladder(struct kvp_spec *spec, const struct kvp_model *model)
{
	enum kvp_code keys = spec->kquant, values = spec->vquant;

	spec->ladder = (struct kvp_ladder){
		.formats = { append_type(spec, model) },
		.nr_rungs = 1,
		.max_error = (float)spec->max_error,
	};
	for (enum kvp_code code = KVP_CODE_INT8; code < KVP_NR_CODES; code++)
		add_rung(spec, kvp_min(keys, code), kvp_min(values, code));
	if (spec->preset->scheme == KVP_SCHEME_RANGED)
		add_rung(spec, coarser(keys), coarser(values));
	if (spec->preset->scheme == KVP_SCHEME_RANGED_32 && keys && values)
		spec->keys_only_format = kvp_format_make(spec->ladder.formats[0], keys,
							 KVP_CODE_FLOAT, spec->preset->scheme);
}

static int bind_recall(struct kvp_spec *spec, const struct kvp_pager *pager)
{
	const struct kvp_preset *preset = spec->preset;

	if (!pager->spills &&
	    (spec->recall == KVP_RECALL_ON || (preset->always_recalls && spec->ratio)))
		return kvp_fail(-EINVAL,
				"the policy \"%s\" with %s needs a tier to spill to: give the "
				"pager a disk",
				preset->name, preset->always_recalls ? "a ratio" : "recall=on");
	spec->recalls = preset->always_recalls || ((preset->traits & KVP_POLICY_RECALLS) &&
						   pager->spills && spec->recall != KVP_RECALL_OFF);
	return 0;
}

/* A pruned layer's tokens have gaps, which neither a window nor another layer could allow for. */
static int check_prunable(const struct kvp_spec *spec, const struct kvp_model *model)
{
	for (uint32_t i = 0; i < model->nr_layers; i++)
		if (model->layers[i].window || !model->layers[i].appends)
			return kvp_fail(-EINVAL,
					"the policy \"%s\" cannot prune layer %u, which %s",
					spec->preset->name, i,
					model->layers[i].window ? "has a sliding window" :
								  "shares another's KV");
	return 0;
}

/* An expansion needs every token and the one before it, and shows no policy its weights. */
static int check_latent_layers(const struct kvp_preset *preset, const struct kvp_model *model)
{
	if (!preset->traits ||
	    (preset->traits == KVP_POLICY_LOSSY && preset->wish == kvp_wish_uniform))
		return 0;
	for (uint32_t i = 0; i < model->nr_layers; i++)
		if (model->layers[i].latent_dim)
			return kvp_fail(-EINVAL,
					"the policy \"%s\" does not suit layer %u, which holds "
					"latents; \"exact\" and \"keep\" do",
					preset->name, i);
	return 0;
}

int kvp_spec_bind(struct kvp_spec *spec, const struct kvp_model *model)
{
	if (check_latent_layers(spec->preset, model))
		return -EINVAL;
	if ((spec->preset->traits & KVP_POLICY_NEEDS_CLASSES) && !model->token_classes)
		return kvp_fail(-EINVAL,
				"the policy \"%s\" needs to know special tokens and punctuation, "
				"but the model has no token classes",
				spec->preset->name);
	if (spec->positions == KVP_POSITIONS_RANK && !kvp_model_has_rope(model)) {
		if (spec->positions_given)
			return kvp_fail(
				-EINVAL,
				"positions=rank needs RoPE, which no layer of the model describes");
		spec->positions = KVP_POSITIONS_ORIGINAL;
	}
	if ((spec->preset->traits & KVP_POLICY_PRUNES) && check_prunable(spec, model))
		return -EINVAL;
	if (bind_recall(spec, model->pager))
		return -EINVAL;
	build_ladder(spec, model);
	if (spec->preset->traits & KVP_POLICY_PROJECTS) {
		spec->nr_latent_rungs = spec->ladder.nr_rungs;
		spec->ladder.nr_rungs = 1;
	}
	spec->scorer = spec->preset->scorer;
	return spec->scorer_name[0] ? kvp_scorers_find(model->pager, spec) : 0;
}
