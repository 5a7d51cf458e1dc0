/*
 * generate.c - continue a prompt with llama.cpp, skipping what an earlier run has computed.
 *
 *	generate MODEL.gguf --disk FOLDER PROMPT
 *	generate MODEL.gguf --daemon SOCKET PROMPT
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../kvpager_llama.h"

/* llama.cpp 1.0 has a successor to llama_decode(), which earlier builds lack. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

enum {
	CONTEXT_TOKENS = 4096,
	ANSWER_TOKENS = 16,
	SEQ = 0,
	SPARE_SEQ = 1
};

static void require(bool condition, const char *complaint)
{
	if (condition)
		return;
	fprintf(stderr, "generate: %s\n", complaint);
	exit(1);
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused)
{
	(void)unused;
	if (level == GGML_LOG_LEVEL_ERROR)
		fputs(text, stderr);
}

static void decode(struct llama_context *context, struct kvp_llama *cache, llama_token *tokens,
		   uint32_t nr_tokens)
{
	if (!nr_tokens)
		return;
	require(!llama_decode(context, llama_batch_get_one(tokens, (int32_t)nr_tokens)),
		"llama_decode() failed");
	kvp_llama_note(cache, SEQ, tokens, nr_tokens);
}

static void answer(struct llama_context *context, struct kvp_llama *cache, const char *text)
{
	const struct llama_vocab *vocab = llama_model_get_vocab(llama_get_model(context));
	struct llama_sampler *sampler = llama_sampler_init_greedy();
	static llama_token prompt[CONTEXT_TOKENS - ANSWER_TOKENS];
	int32_t nr_tokens = llama_tokenize(vocab, text, (int32_t)strlen(text), prompt,
					   CONTEXT_TOKENS - ANSWER_TOKENS, true, true);
	uint32_t nr_restored;
	llama_token token;

	require(nr_tokens > 0, "the prompt is empty or too long");
	/* A cache that fails costs time, and never the answer. */
	if (kvp_llama_restore(cache, SEQ, prompt, (uint32_t)nr_tokens, &nr_restored))
		fprintf(stderr, "generate: %s\n", kvp_llama_last_error());
	fprintf(stderr, "%u of %d prompt tokens were cached\n", nr_restored, nr_tokens);

	/* Stored before the last token, so that a snapshot too can serve this prompt again. */
	decode(context, cache, prompt + nr_restored, (uint32_t)nr_tokens - 1 - nr_restored);
	if (kvp_llama_store(cache, SEQ, NULL))
		fprintf(stderr, "generate: %s\n", kvp_llama_last_error());

	token = prompt[nr_tokens - 1];
	for (int i = 0; i < ANSWER_TOKENS; i++) {
		char piece[256];
		int32_t len_bytes;

		decode(context, cache, &token, 1);
		token = llama_sampler_sample(sampler, context, -1);
		if (llama_vocab_is_eog(vocab, token))
			break;
		len_bytes = llama_token_to_piece(vocab, token, piece, sizeof(piece), 0, false);
		printf("%.*s", len_bytes > 0 ? len_bytes : 0, piece);
	}
	putchar('\n');
	llama_sampler_free(sampler);
}

static void run(struct kvp_pager *pager, const char *model_path, const char *text)
{
	struct llama_model *model =
		llama_model_load_from_file(model_path, llama_model_default_params());
	struct llama_context_params params = llama_context_default_params();
	uint8_t digest[KVP_LLAMA_DIGEST_BYTES];
	struct kvp_llama_options options = { .params = &params,
					     .weights = { digest, sizeof(digest) },
					     .spare_seq = SPARE_SEQ };
	struct llama_context *context;
	struct kvp_llama *cache = NULL;

	require(model, "cannot load the model");
	params.n_ctx = params.n_batch = CONTEXT_TOKENS;
	params.n_seq_max = SPARE_SEQ + 1;
	params.kv_unified = true;
	context = llama_init_from_model(model, params);
	require(context, "cannot create a context");
	if (kvp_llama_digest(model_path, digest) ||
	    kvp_llama_open(pager, context, &options, &cache))
		require(false, kvp_llama_last_error());

	answer(context, cache, text);

	kvp_llama_close(cache);
	llama_free(context);
	llama_model_free(model);
}

int main(int argc, char **argv)
{
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = 256 << 20);
	struct kvp_pager *pager = NULL;

	if (argc == 5 && !strcmp(argv[2], "--disk")) {
		config.disk_dir = argv[3];
		config.store_bytes = 1 << 30;
	} else if (argc == 5 && !strcmp(argv[2], "--daemon")) {
		config.daemon = argv[3];
	} else {
		fputs("usage: generate MODEL.gguf (--disk FOLDER | --daemon SOCKET) PROMPT\n",
		      stderr);
		return 2;
	}
	if (kvp_pager_open(&config, &pager))
		require(false, kvp_last_error());
	llama_log_set(log_errors, NULL);
	ggml_backend_load_all();
	llama_backend_init();

	run(pager, argv[1], argv[4]);

	llama_backend_free();
	/* This writes the rest to the disk. */
	kvp_pager_close(pager);
	return 0;
}
