/* policy.c - a policy string is refused with its cause, or gives a sequence that can decode. */
#include <ctype.h>
#include <math.h>

#include "base/random.h"
#include "pager/policy/spec.h"
#include "tests/fuzz/harness/fuzz.h"

#define LAYERS 2
#define Q_HEADS 2
#define DIM 32
#define PROMPT_TOKENS 72
#define NR_DECODED 3

static struct kvp_pager *pager;
static struct kvp_model *model;
static float noise[PROMPT_TOKENS * Q_HEADS * DIM];

/* Attention gives a mean of values, which lie between -1 and 1, so only coding can leave that. */
static void forward(struct kvp_seq *seq, uint32_t nr_tokens)
{
	static const int32_t ids[PROMPT_TOKENS];
	static float output[ARRAY_SIZE(noise)];
	struct kvp_tensor rows = { .data = noise };
	struct kvp_attend_item item = KVP_INIT(kvp_attend_item, .seq = seq, .nr_queries = nr_tokens,
					       .queries.data = noise, .output.data = output);

	require_ok(kvp_step_begin(seq, nr_tokens, ids));
	for (uint32_t layer = 0; layer < LAYERS; layer++) {
		struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);

		require_ok(kvp_seq_append(seq, layer, nr_tokens, &rows, &rows));
		require_ok(kvp_attend(&call, &item, 1));
		for (uint32_t i = 0; i < nr_tokens * Q_HEADS * DIM; i++)
			require(fabsf(output[i]) < 4);
	}
	require_ok(kvp_step_commit(seq));
}

static void decode(const char *text)
{
	const struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = text);
	struct kvp_seq *seq;
	int err = kvp_seq_create(model, &options, &seq);

	require_cause(err);
	if (err)
		return;
	forward(seq, PROMPT_TOKENS);
	for (int i = 0; i < NR_DECODED; i++)
		forward(seq, 1);
	kvp_seq_free(seq);
}

static void run(struct input input)
{
	char *text = take_text(&input);
	struct kvp_spec spec, loud;
	int err = kvp_spec_parse(text, &spec);

	require(!err || err == -EINVAL);
	require_cause(err);
	if (!err) {
		require(spec.width % 2 && isfinite(spec.ratio) && spec.alpha >= 0 &&
			spec.alpha <= 1);
		/* One with a path would open it. */
		if (!spec.path.len)
			decode(text);
	}
	for (char *at = text; *at; at++)
		*at = (char)toupper((unsigned char)*at);
	require(kvp_spec_parse(text, &loud) == err);
	require(err || (loud.preset == spec.preset && loud.budget == spec.budget &&
			loud.ratio == spec.ratio && loud.kquant == spec.kquant));
	free(text);
}

static void start(void)
{
	static float frequencies[DIM / 2];
	const struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = 64 * MIB, .nr_threads = 1);
	const struct kvp_layer_desc layer =
		KVP_INIT(kvp_layer_desc, .nr_q_heads = Q_HEADS, .key_dim = DIM,
			 .nr_rope_pairs = DIM / 2, .rope_frequencies = frequencies);
	const struct kvp_model_desc desc =
		KVP_INIT(kvp_model_desc, .dtype = KVP_F32, .page_tokens = 16, .layers = &layer,
			 .nr_layers = LAYERS, .nr_layer_descs = 1);
	uint64_t random = 1;

	for (size_t i = 0; i < ARRAY_SIZE(noise); i++)
		noise[i] = (float)(2 * kvp_random_unit(&random) - 1);
	for (size_t i = 0; i < ARRAY_SIZE(frequencies); i++)
		frequencies[i] = powf(0.6f, (float)i);
	require_ok(kvp_pager_open(&config, &pager));
	require_ok(kvp_model_create(pager, &desc, &model));
	for (uint32_t i = 0; kvp_preset(i); i++) {
		const struct kvp_preset *preset = kvp_preset(i);
		struct stream seed;

		stream_open(&seed);
		fprintf(seed.out, "%s:%s%s", preset->name,
			preset->traits & KVP_POLICY_TAKES_BUDGET ? "budget=70," : "",
			preset->defaults);
		stream_add_as_seed(&seed);
	}
}

const struct target policy_target = {
	.name = "policy",
	.quick_runs = 1500,
	.max_bytes = 256,
	.seeds = TEXTS("auto:ratio=4,recall=on,hot=16", "auto:recall=off,hot=1",
		       "tova:ratio=2,budget=9", " H2O : ratio = 25e-1 , kquant=int8",
		       "lorc:projections=\"a,b\",recent=16",
		       "snapkv:budget=8,quant=int4,residual=1"),
	.words = TEXTS("budget=", "ratio=", "sinks=", "recent=", "quant=", "kquant=", "vquant=",
		       "residual=", "scales=channel", "max_error=", "half", "none", "int2", "int4",
		       "int8", "f16", "bf16", "original", "kvpress", "off", "=0,", "=1,", "1e6",
		       "4096", "1e-300"),
	.start = start,
	.run = run,
};
