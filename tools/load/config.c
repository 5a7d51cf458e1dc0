/* config.c - the command line of kvpager load. */
#include "tools/load/config.h"

#include <assert.h>
#include <string.h>

#include "base/util.h"
#include "pager/host.h"
#include "tools/load/distribution.h"
#include "tools/load/synth.h"

#define MAX_SEQUENCES 65536
#define MIN_SOFTCAP 0.01
#define POLICIES_PER_LINE 8
#define MAX_MODE_OPTIONS 48
/* The longest draw must fit a sequence. */
#define MAX_LENGTH ((double)KVP_MAX_TOKENS / KVP_LENGTH_TAIL)
/* Beyond this, threads go to attention instead: each worker costs buffers. */
#define DEFAULT_MAX_WORKERS 8

static const char *const idle_advice_names[] = { "cold", "pageout", "none", NULL };
static const char *const audit_depth_names[] = { "full", "sample", NULL };

static const struct kvp_load_config defaults = {
	.policy = "exact",
	.nr_sequences = 8,
	.seconds = 5,
	.seed = 1,
	.context = 1024,
	.output = 256,
	.nr_turns = 1,
	.follow_up = 64,
	.think_seconds = 1,
	.skew = 1,
	.batch = 4,
	.chunk = 512,
	.verify_rate = 0.02,
};

static void print_presets(FILE *out)
{
	fputs("\nPolicies:", out);
	for (uint32_t i = 0; kvp_policy_name(i); i++)
		fprintf(out, "%s%s", i % POLICIES_PER_LINE ? " " : "\n  ", kvp_policy_name(i));
	fputs("\n\nModels:\n", out);
	for (const struct kvp_geometry *preset = kvp_geometry_presets; preset->name; preset++)
		fprintf(out, "  %-14s%s\n", preset->name, kvp_geometry_describe(preset).text);
	fputs("\nTo search one long sequence for needles: kvpager load --needles --help\n"
	      "To replay a trace through the prefix cache: kvpager load --trace --help\n"
	      "To load a daemon from many processes: kvpager load --daemon --help\n",
	      out);
	fputs("\nExit status: 0 if all comparisons agreed, 1 for a failure, 2 for bad usage.\n",
	      out);
}

/* Options that name something, which the config holds in another form. */
struct names {
	const char *model;
	const char *dtype;
};

static bool parse(struct kvp_load_config *config, struct names *names,
		  const struct kvp_command *mode, int argc, char **argv, int *exit_status)
{
	struct kvp_geometry *geometry = &config->geometry;
	const struct kvp_option options[] = {
		{ .help = "Pager" },
		{ "ram", "SIZE", "RAM budget (default half of the usable memory)",
		  .size = &config->ram_bytes, .min = 1 },
		{ "disk", "DIR", "folder for swap (default no disk tier)",
		  .string = &config->disk_dir },
		{ "disk-size", "SIZE", "most that swap may grow to", .size = &config->disk_bytes,
		  .min = 1 },
		{ "device", "NAME", "keep pages on a GPU: cuda or cuda:N (default the CPU)",
		  .string = &config->device },
		{ "device-mem", "SIZE", "its budget; implies cuda (default half of what is free)",
		  .size = &config->device_bytes, .min = 1 },
		{ "policy", "SPEC", "a policy from the list below, as NAME or NAME:key=value,...",
		  .string = &config->policy },
		{ "io-engine", "NAME", "auto, io_uring or threads", .string = &config->io_engine },
		{ "kernel", "NAME", "auto, scalar or avx2", .string = &config->kernel },
		{ "trim-windows", NULL, "free pages that have left a sliding window",
		  .flag = &config->trim_windows },

		{ .help = "Model (the other options override the preset)" },
		{ "model", "NAME", "a preset from the list below", .string = &names->model },
		{ "dtype", "TYPE", "stored type", .string = &names->dtype,
		  .choices = kvp_geometry_dtypes },
		{ "layers", "N", "layers", .count = &geometry->nr_layers, .min = 1,
		  .max = KVP_MAX_LAYERS },
		{ "q-heads", "N", "query heads", .count = &geometry->nr_q_heads, .min = 1,
		  .max = KVP_MAX_HEADS },
		{ "kv-heads", "N", "KV heads", .count = &geometry->nr_kv_heads, .min = 1,
		  .max = KVP_MAX_HEADS },
		{ "head-dim", "N", "width of a key", .count = &geometry->key_dim,
		  .min = KVP_SYNTH_MIN_KEY_DIM, .max = KVP_MAX_HEAD_DIM },
		{ "value-dim", "N", "width of a value, if it differs",
		  .count = &geometry->value_dim, .min = 1, .max = KVP_MAX_HEAD_DIM },
		{ "window", "TOKENS", "sliding window; 0 for none", .count = &geometry->window,
		  .max = KVP_MAX_TOKENS },
		{ "full-every", "N", "every N-th layer has no window; 0 for none",
		  .count = &geometry->full_every, .max = KVP_MAX_LAYERS },
		{ "softcap", "X", "logit soft cap; 0 for none", .real = &geometry->softcap,
		  .max = 1000 },
		{ "page-tokens", "N", "tokens per page, a multiple of 16",
		  .count = &geometry->page_tokens, .min = 16, .max = KVP_MAX_PAGE_TOKENS },
	};
	struct kvp_option all[ARRAY_SIZE(options) + MAX_MODE_OPTIONS];
	struct kvp_command command = *mode;

	assert(mode->nr_options <= MAX_MODE_OPTIONS);
	memcpy(all, options, sizeof(options));
	memcpy(all + ARRAY_SIZE(options), mode->options, mode->nr_options * sizeof(*all));
	command.options = all;
	command.nr_options += ARRAY_SIZE(options);
	command.print_notes = print_presets;
	return kvp_options_parse(&command, argc, argv, exit_status);
}

int kvp_load_refuse_model(const char *name)
{
	char choices[256] = "";
	size_t len = 0;

	for (const struct kvp_geometry *preset = kvp_geometry_presets;
	     preset->name && len < sizeof(choices); preset++)
		len += snprintf(choices + len, sizeof(choices) - len, "%s%s", len ? ", " : "",
				preset->name);
	return kvp_usage_error("load", "--model '%.200s': choose from %s", name, choices);
}

static void resolve_defaults(struct kvp_load_config *config, const struct names *names)
{
	uint32_t nr_batches = kvp_div_up(config->nr_sequences, config->batch);

	for (int i = 0; names->dtype && kvp_geometry_dtypes[i]; i++)
		if (!strcmp(names->dtype, kvp_geometry_dtypes[i]))
			config->geometry.dtype = KVP_F32 + i;
	if (config->device_bytes && !config->device)
		config->device = "cuda";
	config->geometry.on_device = config->device;
	if (!config->geometry.value_dim)
		config->geometry.value_dim = config->geometry.key_dim;
	if (!config->nr_threads)
		config->nr_threads =
			kvp_clamp(kvp_host_cpus(), config->nr_workers, KVP_MAX_THREADS);
	if (!config->nr_workers)
		config->nr_workers =
			kvp_clamp(kvp_min(config->nr_threads, nr_batches), 1, DEFAULT_MAX_WORKERS);
	/* Or the first workers would take every sequence and leave the others idle. */
	config->batch =
		kvp_min(config->batch, kvp_div_up(config->nr_sequences, config->nr_workers));
}

static int check(struct kvp_load_config *config)
{
	const struct kvp_geometry *geometry = &config->geometry;

	if (config->disk_bytes && !config->disk_dir)
		return kvp_usage_error("load", "--disk-size needs --disk DIR");
	if (config->device && config->kernel && strcmp(config->kernel, "auto") != 0)
		return kvp_usage_error("load",
				       "--kernel is for the CPU, and --device for a GPU; give one");
	if (geometry->nr_q_heads % geometry->nr_kv_heads)
		return kvp_usage_error("load",
				       "--q-heads (%u) must be a multiple of --kv-heads (%u)",
				       geometry->nr_q_heads, geometry->nr_kv_heads);
	if (geometry->softcap != 0 && geometry->softcap < MIN_SOFTCAP)
		return kvp_usage_error("load", "--softcap must be 0 or at least %g", MIN_SOFTCAP);
	if (config->nr_workers > config->nr_threads)
		return kvp_usage_error("load", "--workers (%u) cannot exceed --threads (%u)",
				       config->nr_workers, config->nr_threads);
	if (kvp_promise_read(&config->promise, config->policy, config->disk_dir || config->device))
		return kvp_usage_error("load", "--policy: %s", kvp_last_error());
	return 0;
}

bool kvp_load_config_parse_mode(struct kvp_load_config *config, const struct kvp_command *mode,
				int argc, char **argv, int *exit_status)
{
	struct names names = { .model = kvp_geometry_presets[0].name };
	const struct kvp_geometry *preset;

	if (!parse(config, &names, mode, argc, argv, exit_status))
		return false;
	preset = kvp_geometry_find(names.model);
	if (!preset) {
		*exit_status = kvp_load_refuse_model(names.model);
		return false;
	}
	/* Again, on top of the preset, so that overrides may come before --model. */
	config->geometry = *preset;
	if (!parse(config, &names, mode, argc, argv, exit_status))
		return false;
	resolve_defaults(config, &names);
	*exit_status = check(config);
	return !*exit_status;
}

bool kvp_load_config_parse(struct kvp_load_config *config, int argc, char **argv, int *exit_status)
{
	const struct kvp_option options[] = {
		{ .help = "Traffic" },
		{ "sequences", "N", "sequences alive at once", .count = &config->nr_sequences,
		  .min = 1, .max = MAX_SEQUENCES },
		{ "seconds", "N", "length of the decode phase", .seconds = &config->seconds },
		{ "seed", "N", "seed of all content and draws", .number = &config->seed },
		{ "arrival-rate", "X",
		  "Poisson arrivals per second (default a new sequence as soon as one ends)",
		  .real = &config->arrivals_per_second, .min = 1e-6, .max = 1e9 },
		{ "context", "TOKENS", "mean prompt length", .count = &config->context, .min = 1,
		  .max = MAX_LENGTH },
		{ "context-dist", "SHAPE", "spread of prompts and follow-ups",
		  .choice = &config->context_dist, .choices = kvp_distribution_names },
		{ "output", "TOKENS", "mean tokens decoded per turn", .count = &config->output,
		  .min = 1, .max = MAX_LENGTH },
		{ "output-dist", "SHAPE", "their spread", .choice = &config->output_dist,
		  .choices = kvp_distribution_names },
		{ "turns", "N", "turns per sequence", .count = &config->nr_turns, .min = 1 },
		{ "follow-up", "TOKENS", "mean prompt length of later turns",
		  .count = &config->follow_up, .min = 1, .max = MAX_LENGTH },
		{ "think", "SECONDS", "mean pause between turns",
		  .seconds = &config->think_seconds },
		{ "idle-advice", "NAME", "what the pager is told at a pause",
		  .choice = &config->idle_advice, .choices = idle_advice_names },
		{ "fork-rate", "P", "share of new sequences that fork a running one",
		  .real = &config->fork_rate, .max = 1 },
		{ "truncate-rate", "P", "share of decode steps that first take tokens back",
		  .real = &config->truncate_rate, .max = 1 },
		{ "skew", "X", "pull of sinks and heavy hitters; 0 for flat attention",
		  .real = &config->skew, .max = 2 },

		{ .help = "Engine" },
		{ "threads", "N",
		  "workers and attention threads together (default the usable CPUs)",
		  .count = &config->nr_threads, .min = 1, .max = KVP_MAX_THREADS },
		{ "workers", "N", "threads that run batches (default one per batch, up to 8)",
		  .count = &config->nr_workers, .min = 1, .max = KVP_MAX_THREADS },
		{ "batch", "N", "most sequences in a decode step", .count = &config->batch,
		  .min = 1, .max = KVP_LOAD_MAX_BATCH },
		{ "chunk", "TOKENS", "most tokens in a prefill step", .count = &config->chunk,
		  .min = 1, .max = KVP_LOAD_MAX_CHUNK },

		{ .help = "Verification" },
		{ "verify-rate", "P", "share of decoded tokens whose attention is checked",
		  .real = &config->verify_rate, .max = 1 },
		{ "audit", "DEPTH", "how much of each layer is checked when a sequence ends",
		  .choice = &config->audit_depth, .choices = audit_depth_names },
		{ "wrong-token", NULL, "store one wrong value, to see verification fail",
		  .flag = &config->wrong_token },

		{ .help = "Output" },
		{ "json", NULL, "print the report as one JSON object", .flag = &config->json },
		{ "quiet", NULL, "show no progress", .flag = &config->quiet },
	};
	const struct kvp_command command = {
		.name = "load",
		.summary = "Run a synthetic serving load on an embedded pager, and verify it.",
		.options = options,
		.nr_options = ARRAY_SIZE(options),
	};

	*config = defaults;
	return kvp_load_config_parse_mode(config, &command, argc, argv, exit_status);
}

struct kvp_config kvp_load_pager_config(const struct kvp_load_config *config)
{
	return (struct kvp_config){
		.size = sizeof(struct kvp_config),
		/* The pager counts one caller; the other workers come out of its share. */
		.nr_threads = config->nr_threads - config->nr_workers + 1,
		.ram_bytes = config->ram_bytes,
		.disk_dir = config->disk_dir,
		.disk_bytes = config->disk_bytes,
		.io_engine = config->io_engine,
		.kernel = config->kernel,
		.device = config->device,
		.device_bytes = config->device_bytes,
	};
}
