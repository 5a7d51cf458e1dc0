/*
 * kvpager.h - virtual memory for the KV cache of language models.
 *
 * A pager owns a RAM budget and, optionally, swap and a store on disk. A model
 * describes a geometry to it. A sequence holds the keys and values of one
 * context. Each forward pass is a step:
 *
 *	kvp_step_begin(seq, nr_tokens, token_ids);
 *	for each layer:
 *		kvp_seq_append(seq, layer, nr_tokens, &keys, &values);
 *		kvp_attend(&call, items, nr_items);
 *	kvp_step_commit(seq);			or kvp_step_abort(seq)
 *
 * Errors. Functions return 0 or a negative errno, and kvp_last_error() names
 * the cause. These have the same meaning everywhere:
 *	-EINVAL	a bad argument, or a call out of order
 *	-E2BIG	a struct from a newer header uses a field that this library lacks
 *	-ENOMEM	a budget is exhausted, or the system or the device refused memory
 *	-ENOSPC	the disk tier is full or takes no more writes
 *	-EIO	a swapped page could not be read back intact, or the device failed
 *	-ENODEV	the device, its driver or its plug-in is missing
 *	-EBUSY	a mapping, another live object or another process is in the way
 *	-ENOTCONN	the daemon did not answer in time, or refused this client
 *	-ECHILD	the pager was opened by a parent process, before fork()
 *
 * Threads. Any thread may call anything. Calls on one sequence take turns.
 * Nothing may be in progress on an object that is being freed. A thread that
 * attends, or that an executor lends, should have 512 KiB of stack.
 *
 * Structs begin with their size and grow only at the end. Zero selects a
 * field's default, so start from KVP_INIT(). The elements of an array all have
 * the size of the first. No pointer is kept beyond the call unless stated.
 */
#ifndef KVPAGER_H
#define KVPAGER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVP_VERSION "0.1.0"

#define KVP_API __attribute__((visibility("default")))
#define KVP_MUST_CHECK __attribute__((warn_unused_result))

/* struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = 1 << 30); */
#define KVP_INIT(type, ...) \
	{ \
		.size = sizeof(struct type), __VA_ARGS__ \
	}

#define KVP_MAX_LAYERS 1024
#define KVP_MAX_HEADS 1024
#define KVP_MAX_HEAD_DIM 256
#define KVP_MAX_LATENT_DIM 512
#define KVP_MAX_PAGE_TOKENS 256
#define KVP_MAX_TOKENS (1u << 30)
#define KVP_MAX_SEQUENCES (1u << 22)
#define KVP_MAX_THREADS 1024
#define KVP_MAX_KEY_BYTES 4096
#define KVP_MAX_VALUE_BYTES (1u << 28)
#define KVP_MAX_BATCH_BLOCKS (1u << 20)

struct kvp_pager;
struct kvp_model;
struct kvp_seq;
struct kvp_namespace;
struct kvp_block_queue;

/* The version of the loaded library. */
KVP_API const char *kvp_version(void);

/* Why this thread's latest failed call failed. Valid until its next call. */
KVP_API const char *kvp_last_error(void);

/*
 * Reads a size such as "4096", "64M", "1.5 GiB" or "256mb". K, M, G and T are
 * powers of 1024 however they are spelled.
 */
KVP_API KVP_MUST_CHECK int kvp_size_parse(const char *text, uint64_t *bytes);

/* ---- Policies ---- */

/*
 * A policy is a string, NAME or NAME:key=value,key=value; docs/policies.md
 * lists them. All but "exact" are lossy: they quantize, project or evict tokens.
 */

/* Checks a policy string without using it. The error lists the valid choices. */
KVP_API KVP_MUST_CHECK int kvp_policy_check(const char *policy);

/* The name of built-in policy number @index, or NULL past the last. */
KVP_API const char *kvp_policy_name(uint32_t index);

#define KVP_POLICY_LOSSY (1u << 0)
#define KVP_POLICY_EVICTS (1u << 1)
#define KVP_POLICY_TAKES_BUDGET (1u << 2) /* budget= */
#define KVP_POLICY_TAKES_RATIO (1u << 3) /* ratio= */
#define KVP_POLICY_NEEDS_CLASSES (1u << 4) /* kvp_model_desc.token_classes */
#define KVP_POLICY_USES_ROPE (1u << 5) /* it turns keys, where layers describe RoPE */
#define KVP_POLICY_RECALLS (1u << 6) /* with a lower tier, it reads evicted tokens back */
#define KVP_POLICY_PROJECTS (1u << 7) /* projections=; keys must have their positions' RoPE */
#define KVP_POLICY_PRUNES (1u << 8) /* kvp_step_select() can spare the engine tokens */

KVP_API KVP_MUST_CHECK int kvp_policy_traits(const char *policy, uint32_t *traits);

/* ---- Pagers ---- */

enum kvp_log_level {
	KVP_LOG_ERROR = 1,
	KVP_LOG_WARNING = 2,
};

/* Pages that leave the device go straight to disk, so that little RAM is page-locked. */
#define KVP_NO_HOST_TIER (1u << 0)
/* Only kvp_pager_open_store() opens the store. Until then the cache is in memory alone. */
#define KVP_MANUAL_STORE (1u << 1)

struct kvp_config {
	uint32_t size;
	/* Threads for one attention call, the caller included. 0: the usable CPUs. */
	uint32_t nr_threads;
	/* Frames, metadata and staging together. 0: half of the usable memory. */
	uint64_t ram_bytes;
	/* Folder for swap and the store, created if it is missing. NULL: no disk tier. */
	const char *disk_dir;
	/* Most that the two may grow to together. 0: nine tenths of the free space. */
	uint64_t disk_bytes;
	/* "io_uring" or "threads". NULL or "auto": io_uring where it is allowed. */
	const char *io_engine;
	/* "scalar" or "avx2". NULL or "auto": the fastest that this CPU runs. */
	const char *kernel;
	/*
	 * Hears of fallbacks and disk faults until the pager is closed. Runs on
	 * any thread and must not call the pager. NULL: silence.
	 */
	void (*log)(void *context, enum kvp_log_level level, const char *message);
	void *log_context;
	/*
	 * "cuda" or "cuda:N": pages are kept and attended to on that GPU. What it has
	 * no room for goes to RAM, and then to disk. NULL: "cuda" if @device_bytes is
	 * set, and otherwise the CPU.
	 */
	const char *device;
	/* Frames, tables and scratch on the device. 0: half of what it has free. */
	uint64_t device_bytes;
	uint32_t flags;
	uint32_t reserved;
	/*
	 * The store's part of @disk_bytes, which swap may use until a store is opened.
	 * 0: half. Without @disk_bytes too, the store keeps its size, and a new one gets
	 * half, up to 64 GiB.
	 */
	uint64_t store_bytes;
	/* What the cache evicts first: "learned" or "lru". NULL: "learned". */
	const char *replacement;
	/* A read from the store that takes longer is a miss. 0: five seconds. */
	uint64_t store_deadline_ns;
	/*
	 * The socket of a kvpagerd, which then has the values and takes the store's place; the
	 * disk folder is for swap alone. "": where one listens by default. It need not be running.
	 */
	const char *daemon;
	/* Chooses the daemon's tenant. NULL: this process's user does. */
	const char *daemon_password;
	/* A daemon that is silent for longer gives misses, until it answers. 0: two seconds. */
	uint64_t daemon_deadline_ns;
};

/* @config may be NULL for all defaults. */
KVP_API KVP_MUST_CHECK int kvp_pager_open(const struct kvp_config *config, struct kvp_pager **out);

/* Flushes the store, and frees whatever is left of the pager's objects. NULL is ignored. */
KVP_API void kvp_pager_close(struct kvp_pager *pager);

/*
 * Changes the RAM budget. Shrinking blocks until the memory has been given
 * back. If what is stored would not fit, the old budget stays. A budget that is
 * plainly too small is refused at once. A refusal may still have evicted cached
 * blocks if it misses narrowly, or beside lossy sequences or a freed model.
 */
KVP_API KVP_MUST_CHECK int kvp_pager_set_budget(struct kvp_pager *pager, uint64_t ram_bytes);

/* The same for the device's budget. */
KVP_API KVP_MUST_CHECK int kvp_pager_set_device_budget(struct kvp_pager *pager,
						       uint64_t device_bytes);

struct kvp_stats {
	uint32_t size;
	uint32_t direct_io; /* 1 if swap bypasses the page cache */
	const char *io_engine; /* "io_uring", "threads", or "none" without a disk; static */
	const char *kernel; /* "scalar", "avx2" or "cuda"; static */

	uint64_t budget_bytes; /* of RAM, as are the next four */
	uint64_t resident_bytes; /* everything charged to the budget */
	uint64_t resident_peak_bytes;
	uint64_t frame_bytes; /* the part of it that holds pages */
	uint64_t metadata_bytes; /* the rest: tables, descriptors, staging, indexes and values */
	uint64_t pinned_bytes;
	uint64_t logical_bytes; /* dense KV of all committed tokens, each fork in full */
	uint64_t logical_peak_bytes;
	uint64_t swap_bytes; /* pages that have a copy on disk */
	uint64_t swap_peak_bytes;
	uint64_t swap_file_bytes;
	uint64_t sequences;

	/* Counted since the pager was opened. */
	uint64_t pages_spilled; /* written to disk */
	uint64_t pages_faulted; /* read from disk */
	uint64_t pages_read_ahead; /* from disk or the host tier, before a caller waited for them */
	uint64_t pages_dropped; /* frames freed without a write: the disk had the page */
	uint64_t pages_copied; /* by copy-on-write */
	uint64_t pages_migrated; /* by compaction */
	uint64_t pages_quantized; /* by a lossy policy; never under "exact" */
	uint64_t tokens_evicted; /* likewise */
	uint64_t disk_reads;
	uint64_t disk_read_bytes;
	uint64_t disk_writes;
	uint64_t disk_written_bytes;
	uint64_t background_reclaims;
	uint64_t direct_reclaims;
	uint64_t steps_refused;
	uint64_t checksum_errors;
	uint64_t io_errors;
	uint64_t io_fallbacks;
	uint64_t pages_repacked; /* rewritten in the same format, to close the gaps of eviction */
	uint64_t pages_promoted; /* left more precise than asked: their error was too large */
	uint64_t compressions_failed; /* for want of room or by a damaged page; tried again later */
	uint64_t compress_ns; /* spent choosing, quantizing and repacking */

	/* All 0 without a device. */
	uint64_t device_budget_bytes;
	uint64_t device_bytes; /* everything charged to that budget */
	uint64_t device_peak_bytes;
	uint64_t host_tier_bytes; /* pages that have a copy in RAM */
	uint64_t pages_offloaded; /* copied from the device, to RAM or by way of it */
	uint64_t pages_onloaded; /* copied to the device, from RAM or by way of it */
	uint64_t host_syncs; /* times that a call waited for the device, other than for a fault */
	uint64_t table_upload_bytes; /* entries and scales that were sent to the device */

	/* The cache, in memory. */
	uint64_t cache_blocks; /* prefix blocks and values */
	uint64_t cache_bytes; /* of those that nothing uses now, which are the first to go */
	uint64_t tokens_requested; /* by kvp_seq_match() */
	uint64_t tokens_reused;
	uint64_t blocks_hit_memory; /* by a match or a get, as are the next two */
	uint64_t blocks_hit_store;
	uint64_t blocks_missed;
	uint64_t blocks_published; /* or put */
	uint64_t blocks_declined; /* by a tier, for want of room or by a failed write */
	uint64_t blocks_evicted; /* from memory */

	/* The store. All 0 while none is open. */
	uint64_t store_size_bytes;
	uint64_t store_file_bytes;
	uint64_t store_capacity_bytes; /* the part of its size that blocks may take */
	uint64_t store_block_bytes;
	uint64_t store_blocks;
	uint64_t store_put_bytes; /* of new blocks */
	uint64_t store_written_bytes; /* with directories and the blocks that cleaning moved */
	uint64_t store_read_bytes;
	uint64_t store_evictions;
	uint64_t store_checksum_errors;
	uint64_t store_io_errors;
	uint64_t store_timeouts;

	/* All 0 without a daemon. Its hits count as the store's. */
	uint64_t daemon_connected; /* 1 if it answered the latest request */
	uint64_t daemon_connects;
	uint64_t daemon_failures; /* connections refused, lost or silent past the deadline */
	uint64_t daemon_sent_bytes; /* of values, as is the next */
	uint64_t daemon_received_bytes;

	/* Of policies that recall. */
	uint64_t tokens_archived; /* that stopped being hot; they are not among tokens_evicted */
	uint64_t recall_tokens; /* committed by sequences that had such tokens */
	uint64_t pages_recalled; /* chosen from an archive, wherever they were */
	uint64_t pages_refaulted; /* those of them that had to be read from a lower tier */
	uint64_t refault_bytes;
	uint64_t recall_rows; /* heads of queries whose attention was estimated */
	uint64_t
		recall_skipped_ppm; /* the sum of their estimated mass left unread, in millionths */
};

/* Set @stats->size first. */
KVP_API KVP_MUST_CHECK int kvp_pager_stats(struct kvp_pager *pager, struct kvp_stats *stats);

/* ---- Scorers ---- */

/* Set in a slot's position if it holds no token. */
#define KVP_SLOT_EMPTY (1u << 31)

/* What one query paid to the slots of one KV head. Slots are in no particular order. */
struct kvp_observation {
	uint32_t size;
	uint32_t layer;
	uint32_t head;
	uint32_t position; /* of the query */
	uint32_t nr_rows; /* the query heads that share this KV head */
	uint32_t nr_slots;
	const uint32_t *positions; /* [nr_slots] */
	const float *weights; /* [nr_rows][nr_slots]; 0 for slots that are empty or unseen */
	float *scores; /* [nr_slots], to be updated */
};

/* A token as it is appended to one KV head. */
struct kvp_arrival {
	uint32_t size;
	uint32_t layer;
	uint32_t head;
	uint32_t position;
	int32_t token_id;
	uint32_t key_dim;
	uint32_t value_dim;
	uint32_t reserved;
	const float *key;
	const float *value;
};

/*
 * Keeps one score for each token and KV head; the lowest are evicted first, and
 * NaN counts as lowest. The hooks run on any thread, several at once for
 * different heads, and must not call the pager. At least one must be set.
 */
struct kvp_scorer {
	uint32_t size;
	uint32_t window; /* observe() hears of each step's last so many queries. 0: all */
	const char *name; /* up to 31 lower-case letters, digits, '-' and '_' */
	float (*first_score)(void *context, const struct kvp_arrival *arrival); /* NULL: 0 */
	void (*observe)(void *context, const struct kvp_observation *observation);
	void *context; /* kept, like the hooks, until the pager is closed */
};

/* Policies can then name it, as in "custom:scorer=NAME,budget=512". -EEXIST if taken. */
KVP_API KVP_MUST_CHECK int kvp_pager_add_scorer(struct kvp_pager *pager,
						const struct kvp_scorer *scorer);

/* ---- Models ---- */

enum kvp_dtype {
	KVP_DTYPE_DEFAULT = 0, /* in a tensor: the model's type */
	KVP_F32 = 1,
	KVP_F16 = 2,
	KVP_BF16 = 3,
};

struct kvp_layer_desc {
	uint32_t size;
	uint32_t nr_q_heads; /* a multiple of nr_kv_heads */
	uint32_t nr_kv_heads; /* 0: nr_q_heads */
	uint32_t key_dim;
	uint32_t value_dim; /* 0: key_dim */
	/* A query sees this many tokens, itself included. 0: all earlier ones. */
	uint32_t window;
	/*
	 * n > 0: the layer appends nothing and reads the streams of the layer n
	 * before it, which must have the same KV heads and widths.
	 */
	uint32_t shares_back;
	/*
	 * n > 0: the layer has one stream, which holds a latent of n values for each token, and
	 * kvp_attend_call.expand makes its keys and values. Layers that share that stream
	 * need only have the same n. Its sequences may quantize with "keep", but not evict.
	 */
	uint32_t latent_dim;
	/*
	 * Optional, for policies that turn keys: the radians per position by which
	 * RoPE turns each of a key's first @nr_rope_pairs pairs of channels. Pair i
	 * is channels i and i + nr_rope_pairs or, if interleaved, 2i and 2i + 1.
	 */
	const float *rope_frequencies;
	uint32_t nr_rope_pairs;
	uint32_t rope_interleaved;
};

enum kvp_token_class {
	KVP_TOKEN_ORDINARY = 0,
	KVP_TOKEN_SPECIAL = 1,
	KVP_TOKEN_PUNCTUATION = 2,
};

struct kvp_model_desc {
	uint32_t size;
	uint32_t dtype; /* enum kvp_dtype: how keys and values are stored */
	uint32_t page_tokens; /* a multiple of 16. 0: 32 */
	uint32_t nr_layers;
	/* Layer i is layers[i % nr_layer_descs], so one entry serves a uniform model. */
	const struct kvp_layer_desc *layers;
	uint32_t nr_layer_descs; /* 0: nr_layers */
	uint32_t reserved;
	/* Optional [nr_token_classes]: the enum kvp_token_class of each token id. */
	const uint8_t *token_classes;
	uint64_t nr_token_classes;
	/* Optional, up to 127 bytes. A file of projections that names other weights is refused. */
	const char *weights_id;
};

/* Models of any shapes may share a pager. */
KVP_API KVP_MUST_CHECK int kvp_model_create(struct kvp_pager *pager,
					    const struct kvp_model_desc *desc,
					    struct kvp_model **out);

/* The model lives on until its last sequence is freed. NULL is ignored. */
KVP_API void kvp_model_free(struct kvp_model *model);

/* ---- Sequences ---- */

/*
 * Free the pages that have left a layer's sliding window. Truncation can then
 * go back only as far as the start of the latest committed step.
 */
#define KVP_SEQ_TRIM_WINDOWS (1u << 0)

struct kvp_seq_options {
	uint32_t size;
	uint32_t flags;
	const char *policy; /* NULL: "exact" */
};

/*
 * @options may be NULL. The first sequence of a model to name a file of projections reads
 * it, and fails with the system's error if it cannot, -EBADMSG if it is damaged or holds
 * something else, -ENOTSUP if a later release wrote it, and -EINVAL if it suits another model
 * or policy.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_create(struct kvp_model *model,
					  const struct kvp_seq_options *options,
					  struct kvp_seq **out);

/* Also ends an open step, a pin and any mappings. NULL is ignored. */
KVP_API void kvp_seq_free(struct kvp_seq *seq);

/*
 * Makes an independent sequence that shares @seq's pages copy-on-write. Takes
 * metadata only. Not during a step. The child is not pinned.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_fork(struct kvp_seq *seq, struct kvp_seq **out);

/*
 * Keeps the first @nr_tokens. Takes no memory and does no I/O. Not during a
 * step. -ERANGE if the next query would need tokens that are gone: trimmed, or
 * evicted for good since the sequence was that long. Scores are not taken back.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_truncate(struct kvp_seq *seq, uint32_t nr_tokens);

/*
 * Has the sequence's device tensors read and written in the order of @stream, a
 * cudaStream_t, as a kernel of the caller's would. NULL, at first, is the legacy
 * default stream. Calls with such tensors do not wait for their work, so a fault in
 * it may be reported by a later call. Forks inherit the stream, and those of a batch
 * must have the same. It need only exist during the calls that use it.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_set_stream(struct kvp_seq *seq, void *stream);

struct kvp_seq_stats {
	uint32_t size;
	uint32_t nr_tokens; /* committed */
	uint64_t logical_bytes; /* dense KV of those tokens */
	uint64_t page_bytes; /* its pages in any tier, shared ones included */
	uint64_t resident_bytes; /* the part of them that it keeps in RAM, or on the device */
	uint64_t metadata_bytes; /* its tables, descriptors, token ids, scores and scales */
	/* What ratio= bounds: the RAM of its pages, their frames' bookkeeping and its metadata. */
	uint64_t footprint_bytes;
	uint64_t dense_16bit_bytes; /* what ratio= divides */
	uint64_t kept_tokens; /* summed over its streams; if it recalls, only the hot ones */
	uint64_t nr_streams;

	/* All 0 unless it recalls. */
	uint64_t archived_tokens; /* summed over its streams, hot ones included */
	uint64_t spilled_bytes; /* of the archive's pages that it does not keep in the top tier */
	uint64_t summary_bytes; /* a part of metadata_bytes */
	uint64_t pages_refaulted; /* by its attention, since it was created or forked */
	uint64_t refault_bytes;

	/* Both 0 unless its policy projects. */
	uint64_t latent_tokens; /* the part of kept_tokens that is in latent pages */
	uint64_t projection_bytes; /* which its model's sequences share; in no other field */
};

/* Set @stats->size first. */
KVP_API KVP_MUST_CHECK int kvp_seq_stats(struct kvp_seq *seq, struct kvp_seq_stats *stats);

enum kvp_advice {
	KVP_ADVICE_WILLNEED = 1, /* about to run: read it in the background, as far as RAM allows */
	KVP_ADVICE_COLD = 2, /* idle until its next step: reclaim it first */
	KVP_ADVICE_PAGEOUT = 3, /* move it to the next tier down now, and wait for that */
};

/* Advice never changes a result, and does nothing without a lower tier or while pinned. */
KVP_API KVP_MUST_CHECK int kvp_seq_advise(struct kvp_seq *seq, enum kvp_advice advice);

/*
 * Reads the sequence in and keeps it in RAM, or on the device, with whatever it
 * gains later. -ENOMEM if all pins together would exceed the budget; a shared page
 * counts once for each pinned sequence. Pins do not nest, and leave an archive alone.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_pin(struct kvp_seq *seq);
KVP_API void kvp_seq_unpin(struct kvp_seq *seq);

/* ---- Steps ---- */

enum kvp_memory {
	KVP_MEMORY_HOST = 0, /* a pager on a device copies it, and waits before writing to it */
	KVP_MEMORY_DEVICE = 1, /* the pager's own; see kvp_seq_set_stream() */
};

/*
 * A view of [token][head][dim] whose last axis is contiguous. Strides count
 * elements; if both are 0 the tensor is dense in that order. Values of another
 * type than the model's are converted, rounding to nearest. This struct is
 * embedded in others and never grows.
 */
struct kvp_tensor {
	void *data;
	int64_t token_stride;
	int64_t head_stride;
	uint32_t dtype; /* enum kvp_dtype */
	uint32_t memory; /* enum kvp_memory */
};

#define KVP_TOKEN_UNKNOWN (-1)

/*
 * Reserves room, in any tier, for @nr_tokens more in every layer. On failure
 * the sequence is as long as it was: free or truncate another, and retry. When
 * RAM is short, it first compresses sequences whose policies allow that, and may
 * wait up to five seconds for other threads' steps to end, so that theirs can be.
 * @token_ids is [nr_tokens], or NULL if the engine has none.
 */
KVP_API KVP_MUST_CHECK int kvp_step_begin(struct kvp_seq *seq, uint32_t nr_tokens,
					  const int32_t *token_ids);

/*
 * Adds keys (after RoPE) and values, [nr_tokens][nr_kv_heads][dim], to a layer.
 * A step's tokens may come in several calls. May wait for reclaim. After any
 * error but -EINVAL and -EBUSY the step can only be aborted.
 *
 * A layer with a latent_dim takes [nr_tokens][1][latent_dim] as @keys, and no @values.
 * kvp_seq_read() gives the same back.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_append(struct kvp_seq *seq, uint32_t layer, uint32_t nr_tokens,
					  const struct kvp_tensor *keys,
					  const struct kvp_tensor *values);

/* One sequence's part of a batch. */
struct kvp_append_item {
	uint32_t size;
	uint32_t nr_tokens;
	struct kvp_seq *seq;
	struct kvp_tensor keys;
	struct kvp_tensor values;
};

/*
 * kvp_seq_append() for distinct sequences of one model, which a device does in fewer
 * launches. After -EINVAL and -EBUSY nothing has changed; after any other error
 * all their steps can only be aborted.
 */
KVP_API KVP_MUST_CHECK int kvp_append(uint32_t layer, const struct kvp_append_item *items,
				      uint32_t nr_items);

/*
 * -EINVAL, with the step still open, unless every layer has all its tokens.
 * Then lets the policy compress. If that fails, the step stands all the same.
 */
KVP_API KVP_MUST_CHECK int kvp_step_commit(struct kvp_seq *seq);

/*
 * The same in two parts. In between, the step can still be truncated away, as
 * speculative decoding needs. A failed compression loses no more than the
 * policy had chosen to, and can be repeated.
 *
 * With device tensors, "auto" and "keep" may leave a short step's compression
 * unfinished rather than wait. Any further kvp_seq_compress() waits, and finishes it.
 */
KVP_API KVP_MUST_CHECK int kvp_step_commit_deferred(struct kvp_seq *seq);
KVP_API KVP_MUST_CHECK int kvp_seq_compress(struct kvp_seq *seq);

/*
 * Says that the coming steps are chunks of one prompt, which ends when the
 * sequence has @end_tokens. The policy then scores them as one prompt and waits
 * for the last, unless RAM runs short or it counts positions by cache rank.
 * 0 or a truncation withdraws it; the same end again changes nothing. Not during a step.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_expect_prompt(struct kvp_seq *seq, uint32_t end_tokens);

/*
 * How many of the open step's last queries the policy learns from. An engine
 * with a prefill kernel of its own need pass only those to kvp_attend().
 */
KVP_API KVP_MUST_CHECK int kvp_step_observed_queries(struct kvp_seq *seq, uint32_t *nr_queries);

/*
 * Says which of the open step's tokens the engine is to compute in @layer: their rising
 * indices within the step. @indices has room for all of the step's. The layer then takes
 * just those, each with its original position's RoPE, and its queries are those tokens.
 *
 * Call it for each layer from 1 on, once the layer before has attended for the last time.
 * A policy that prunes keeps a subset of that layer's tokens, which always includes those
 * that kvp_step_observed_queries() counts. Any other policy keeps all.
 */
KVP_API KVP_MUST_CHECK int kvp_step_select(struct kvp_seq *seq, uint32_t layer, uint32_t *indices,
					   uint32_t *nr_tokens);

/* Takes the open step back, if there is one. Fails only while a layer is mapped. */
KVP_API int kvp_step_abort(struct kvp_seq *seq);

/*
 * Copies a layer's tokens [@first, @first + @nr_tokens) out, from any tier.
 * Either tensor may be NULL. -ERANGE if some of the tokens are not held. A sequence
 * that recalls gives them all as they were appended.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_read(struct kvp_seq *seq, uint32_t layer, uint32_t first,
					uint32_t nr_tokens, const struct kvp_tensor *keys,
					const struct kvp_tensor *values);

enum kvp_tier {
	KVP_TIER_RAM = 1,
	KVP_TIER_DISK = 2,
	KVP_TIER_DEVICE = 3,
};

#define KVP_KEPT_ARCHIVED (1u << 0) /* the token is in the archive alone */
#define KVP_KEPT_SKIPPED (1u << 1) /* the latest query to choose pages left its page unread */
/* Its value is given as the head's mean, which stands in for skipped tokens. */
#define KVP_KEPT_MEAN (1u << 2)
#define KVP_KEPT_LATENT (1u << 3) /* it is expanded from a latent, whose bits are given */

/* This struct never grows. */
struct kvp_kept_token {
	uint32_t position;
	uint32_t shift; /* under positions by cache rank, its key counts as this much later */
	float score; /* the policy's, before any pooling; 0 if it has none */
	uint8_t key_bits; /* 32, 16, 8, 4 or 2 */
	uint8_t value_bits;
	uint8_t tier; /* enum kvp_tier */
	uint8_t flags; /* KVP_KEPT_* */
};

/*
 * Lists what one KV head holds, by rising position, with its keys and values as
 * attention sees them: decoded, and shifted. @tokens is [capacity], @keys and
 * @values are [capacity][dim], and each may be NULL. Sets *@nr_tokens even with
 * -ERANGE, which says that @capacity is too small for the arrays given.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_read_head(struct kvp_seq *seq, uint32_t layer, uint32_t head,
					     uint32_t capacity, struct kvp_kept_token *tokens,
					     float *keys, float *values, uint32_t *nr_tokens);

/* Copies committed token ids out; KVP_TOKEN_UNKNOWN where a step gave none. */
KVP_API KVP_MUST_CHECK int kvp_seq_read_tokens(struct kvp_seq *seq, uint32_t first,
					       uint32_t nr_tokens, int32_t *token_ids);

/* ---- Attention ---- */

/*
 * Lends the engine's threads: calls @work(@arg) on each of up to @nr_threads
 * threads, at least one, and returns when all those calls have returned.
 */
typedef void kvp_executor_fn(void *context, void (*work)(void *arg), void *arg,
			     uint32_t nr_threads);

/* An executor for OpenMP engines. Its context is the address of their GOMP_parallel. */
KVP_API void kvp_executor_openmp(void *context, void (*work)(void *arg), void *arg,
				 uint32_t nr_threads);

/* Consecutive tokens of a layer with a latent_dim, whose keys and values are wanted. */
struct kvp_expansion {
	uint32_t size;
	uint32_t layer;
	uint32_t item; /* in the batch */
	uint32_t position; /* of the first */
	uint32_t nr_tokens;
	/* enum kvp_memory, of the three arrays of floats: that of the item's output. */
	uint32_t memory;
	/*
	 * Both start one token early, at @position - 1. Before position 0, the latent is
	 * zeros and the id is KVP_TOKEN_UNKNOWN.
	 */
	const float *latents; /* [1 + nr_tokens][latent_dim] */
	const int32_t *token_ids; /* [1 + nr_tokens], always in the host's memory */
	float *keys; /* output [nr_tokens][nr_kv_heads][key_dim], after any RoPE */
	float *values; /* output [nr_tokens][nr_kv_heads][value_dim] */
};

/*
 * Runs on the calling thread and must not call the pager. With device memory, it queues its
 * work on the sequence's stream. Returns 0, or a negative errno, which fails the item.
 */
typedef int kvp_expand_fn(void *context, const struct kvp_expansion *expansion);

struct kvp_attend_call {
	uint32_t size;
	uint32_t layer;
	float scale; /* 0: 1 / sqrt(key_dim) */
	float softcap; /* logits become softcap * tanh(logit / softcap). 0: no cap */
	/* Optional [nr_q_heads]: a logit per head that joins the softmax but has no value. */
	const float *sink_logits;
	kvp_executor_fn *executor; /* NULL: the pager's own threads */
	void *executor_context;
	uint32_t nr_threads; /* 0: the pager's setting, which also bounds its own threads */
	uint32_t reserved;
	kvp_expand_fn *expand; /* for a layer with a latent_dim, and no other */
	void *expand_context;
};

/*
 * One sequence's part of a batch. Its queries are the layer's last @nr_queries
 * tokens. The optional outputs are in the same memory as @output; first_visible,
 * like the call's sink_logits, is always in the host's.
 */
struct kvp_attend_item {
	uint32_t size;
	uint32_t nr_queries;
	struct kvp_seq *seq;
	struct kvp_tensor queries; /* [nr_queries][nr_q_heads][key_dim] */
	struct kvp_tensor output; /* [nr_queries][nr_q_heads][value_dim] */
	/*
	 * Optional [nr_queries]: each query sees no position below this, on top
	 * of the layer's window. A query that sees nothing gives zeros.
	 */
	const uint32_t *first_visible;
	/* Optional output [nr_queries][nr_q_heads]: the natural log of the softmax's sum. */
	float *log_sum_exp;
	/*
	 * Optional outputs: attention weights summed over the queries and over
	 * each KV head's query heads. With n tokens in the layer they are
	 * [nr_kv_heads][ceil(n / page_tokens)] and [nr_kv_heads][n]. To give
	 * them, a sequence that recalls reads its whole archive. -ENOTSUP under a
	 * policy that projects, and in a layer with a latent_dim.
	 */
	float *page_mass;
	float *token_mass;
	int32_t status; /* output: 0, or this item's error */
	uint32_t reserved;
};

/*
 * Causal attention for one layer of distinct sequences of one model, inside or
 * outside a step, wherever their pages are. The result's bits depend neither
 * on where pages are nor on the rest of the batch. On a GPU that holds only for
 * an item of one query: cuBLAS orders its sums by the shape of the whole product.
 * So it does under recall, where queries that are attended together share their pages.
 *
 * Returns the first error. A damaged page fails only the items that read it:
 * each item whose status is 0 has its outputs, and no other's may be used.
 * Every status is set, unless the first item's size is wrong. A step reserves no
 * scratch: -ENOMEM if a full budget lacks what one query needs beyond the usual
 * share. The call may then be repeated, once there is room.
 */
KVP_API KVP_MUST_CHECK int kvp_attend(const struct kvp_attend_call *call,
				      struct kvp_attend_item *items, uint32_t nr_items);

/* ---- Block tables for an engine's own kernel ---- */

/*
 * A page in RAM, or on the device if there is one, in the type that @format names (enum kvp_dtype):
 *	keys	[page_tokens / 16][key_dim][16]		at data
 *	values	[page_tokens][value_pitch]		at data + value_offset_bytes
 * Only the first @nr_tokens slots count. This struct never grows.
 */
struct kvp_page_view {
	const void *data;
	uint32_t position; /* of slot 0 */
	uint16_t nr_tokens;
	uint8_t format;
	uint8_t reserved;
};

struct kvp_table_view {
	const struct kvp_page_view *pages;
	uint32_t nr_pages;
	uint32_t reserved;
};

struct kvp_mapping {
	uint32_t size;
	uint32_t nr_tables; /* the layer's KV heads */
	const struct kvp_table_view *tables;
	uint32_t page_tokens;
	uint32_t value_pitch; /* elements from one token's value to the next */
	uint64_t value_offset_bytes;
};

/*
 * Reads a layer in and fixes its pages, read-only, at their addresses until
 * kvp_seq_unmap(). A windowed layer starts at the first page that the open
 * step, or else the last token, can see. Counts as a pin. Until it is unmapped,
 * the sequence can be read, forked, and appended to in other layers; any other
 * change gives -EBUSY. The pager owns *@out. -ENOTSUP under a lossy policy.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_map(struct kvp_seq *seq, uint32_t layer,
				       const struct kvp_mapping **out);
KVP_API void kvp_seq_unmap(struct kvp_seq *seq, const struct kvp_mapping *mapping);

/* ---- The cache ---- */

/*
 * Sequences publish their prefixes, and engines that keep their own attention put
 * values. Both are blocks: they stay in whatever memory the sequences leave free,
 * and are written behind to the store in the disk folder, where they outlive the
 * process. Any block may be evicted at any time; one that is damaged is a miss.
 */

/* This struct never grows. */
struct kvp_bytes {
	const void *data;
	uint64_t len_bytes;
};

/* All that shaped the blocks, or says who may see them. Any difference is another namespace. */
struct kvp_namespace_desc {
	uint32_t size;
	uint32_t flags; /* none yet */
	/* Required: a digest of the weights' content and the model's settings, not a name. */
	struct kvp_bytes weights;
	struct kvp_bytes adapter; /* the same for adapters */
	/* The dtype, shape and order of values. A sequence's model speaks for itself. */
	struct kvp_bytes layout;
	struct kvp_bytes tenant;
	struct kvp_bytes salt; /* anything else */
	uint32_t rank; /* in tensor or pipeline parallelism */
	uint32_t nr_ranks; /* 0: 1 */
};

/* Also opens the store, if the pager has a disk folder, and fails as kvp_pager_open_store(). */
KVP_API KVP_MUST_CHECK int kvp_namespace_open(struct kvp_pager *pager,
					      const struct kvp_namespace_desc *desc,
					      struct kvp_namespace **out);

/* Its blocks stay, and its sequences go on using it. NULL is ignored. */
KVP_API void kvp_namespace_close(struct kvp_namespace *space);

/* The hexadecimal name that `kvpager stat` and `kvpager purge` use. Valid until it is closed. */
KVP_API const char *kvp_namespace_id(const struct kvp_namespace *space);

/*
 * Ends all its blocks, in constant time, and returns when that is durable in the open
 * store. A closed one follows when this pager next opens it. Sequences that hold tokens
 * now keep them, but can no longer publish.
 */
KVP_API KVP_MUST_CHECK int kvp_namespace_invalidate(struct kvp_namespace *space);

/*
 * Empties the cache in memory, but does nothing if it is open. -EBUSY if another pager has it,
 * -EEXIST if its file is something else, -ENOTSUP if a later release wrote it.
 */
KVP_API KVP_MUST_CHECK int kvp_pager_open_store(struct kvp_pager *pager);

/* Flushes it and lets another pager have it. Empties the cache in memory, too. */
KVP_API KVP_MUST_CHECK int kvp_pager_close_store(struct kvp_pager *pager);

/*
 * Returns when all that was published, put or deleted before will survive a power cut.
 * Fails, once, if a block could not be written behind since the last flush.
 */
KVP_API KVP_MUST_CHECK int kvp_pager_flush(struct kvp_pager *pager);

/* What the engine knows of a prefix's future. It never changes a result. */
enum kvp_reuse_hint {
	KVP_REUSE_UNKNOWN = 0,
	KVP_REUSE_LIKELY = 1, /* a system prompt, or a conversation that awaits a tool */
	KVP_REUSE_NEVER = 2, /* the conversation is over; what it shares with others stays */
};

/* ---- Prefixes ---- */

/* For an empty sequence, and its forks. Its policy may be lossy. */
KVP_API KVP_MUST_CHECK int kvp_seq_set_namespace(struct kvp_seq *seq, struct kvp_namespace *space);

/*
 * Says that the tokens from @position on depend on more than their ids, such as an
 * image, whose content or digest is @identity. Call it before they are matched or
 * appended. It outlasts truncation: another call replaces it, and NULL withdraws it.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_set_media(struct kvp_seq *seq, uint32_t position,
					     const struct kvp_bytes *identity);

struct kvp_prompt {
	uint32_t size;
	uint32_t nr_tokens;
	const int32_t *token_ids;
	/* The last so many are left to the engine, which needs their logits. 0: 1 */
	uint32_t nr_computed;
	uint32_t hint; /* enum kvp_reuse_hint */
};

/*
 * Fills an empty, unpinned sequence with the longest cached prefix of @prompt. It waits
 * for the store, but a damaged block or a lack of room only shortens the match.
 *
 * Under "exact", pages are shared copy-on-write. A lossy sequence gets a copy, is told
 * to expect the prompt, and leaves the engine the queries that its policy learns from.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_match(struct kvp_seq *seq, const struct kvp_prompt *prompt,
					 uint32_t *nr_matched);

/*
 * Caches the whole pages among the first @max_tokens committed ones, without waiting for
 * the store. It stops before a token without an id, a trimmed page, or a lack of room,
 * and publishes nothing new once a lossy policy has compressed the sequence: see
 * kvp_step_commit_deferred(). Not during a step. *@nr_published, which is optional, is
 * the length of the prefix that has been published so far.
 */
KVP_API KVP_MUST_CHECK int kvp_seq_publish(struct kvp_seq *seq, uint32_t max_tokens,
					   enum kvp_reuse_hint hint, uint32_t *nr_published);

/* ---- Blocks, for engines that keep their own attention ---- */

#define KVP_CHAIN_KEY_BYTES 32

/*
 * Writes a key for each whole block of @block_tokens that names all tokens up to its
 * end, after those that the key @parent names, if it is not NULL. @extra, if not NULL,
 * goes into the first. @keys is [nr_tokens / block_tokens][KVP_CHAIN_KEY_BYTES].
 */
KVP_API KVP_MUST_CHECK int kvp_chain_keys(const uint8_t *parent, const struct kvp_bytes *extra,
					  const int32_t *token_ids, uint32_t nr_tokens,
					  uint32_t block_tokens, uint8_t *keys);

enum kvp_block_op {
	KVP_BLOCK_PROBE = 1,
	KVP_BLOCK_GET = 2,
	KVP_BLOCK_PUT = 3,
	KVP_BLOCK_DELETE = 4,
};

/* A stretch of a value, in the host's memory. This struct never grows. */
struct kvp_segment {
	void *data;
	uint64_t len_bytes;
};

struct kvp_block_item {
	uint32_t size;
	/*
	 * Output. 0; -ENOENT for a miss, whatever its cause; -ERANGE if a get's segments
	 * are too short; -ENOMEM or -ENOSPC if a put was declined, which still ends the
	 * earlier value; -ENOTCONN if the daemon did not answer a put or a delete, which
	 * may not. After a get that failed, the segments may hold anything.
	 */
	int32_t status;
	struct kvp_bytes key; /* 1 to KVP_MAX_KEY_BYTES */
	const struct kvp_segment *segments; /* a put's value, or the room for a get's */
	uint32_t nr_segments;
	uint32_t reserved;
	uint64_t value_bytes; /* output of a probe or get, with 0 and -ERANGE */
};

/*
 * The items are consecutive blocks of one prefix, and their keys name their content,
 * so a put leaves a cached value as it is. A probe is of a whole prompt, and is what
 * replacement learns from; one with a parent only continues a request, with its hint.
 * Without this, each put or hit counts as a request of its own.
 */
#define KVP_BLOCKS_CHAIN (1u << 0)
/* It is not a use: replacement learns nothing, and a get adds nothing to RAM. */
#define KVP_BLOCKS_PEEK (1u << 1)
/*
 * Values move straight between the segments and the store, and are not added to RAM.
 * Segments aligned to 4 KiB are not copied at all. Such a get has no deadline.
 */
#define KVP_BLOCKS_DIRECT (1u << 2)

struct kvp_block_batch {
	uint32_t size;
	uint32_t op; /* enum kvp_block_op */
	uint32_t flags;
	uint32_t hint; /* enum kvp_reuse_hint */
	struct kvp_namespace *space;
	struct kvp_block_item *items;
	uint32_t nr_items;
	uint32_t nr_leading; /* output: the items before the first whose status is not 0 */
	struct kvp_bytes parent; /* optional, for a chain: the key before the first item's */
	void *context; /* the caller's */
};

/*
 * Runs a batch on this thread. An error means that it is malformed, or that the budget
 * lacks a few KiB to work with, and that nothing was done.
 */
KVP_API KVP_MUST_CHECK int kvp_blocks_run(struct kvp_block_batch *batch);

KVP_API KVP_MUST_CHECK int kvp_block_queue_create(struct kvp_pager *pager,
						  struct kvp_block_queue **out);

/* Waits for its batches first. NULL is ignored. */
KVP_API void kvp_block_queue_free(struct kvp_block_queue *queue);

/* A descriptor that polls as readable while a finished batch waits. The queue owns it. */
KVP_API int kvp_block_queue_fd(const struct kvp_block_queue *queue);

/*
 * kvp_blocks_run() without the wait. The pager keeps the batch, its items and their keys
 * and segments until it is reaped. A queue's batches take effect in the order of their
 * submission, but may finish in any. An invalidation ends the puts submitted before it.
 */
KVP_API KVP_MUST_CHECK int kvp_block_queue_submit(struct kvp_block_queue *queue,
						  struct kvp_block_batch *batch);

/*
 * Hands back up to @max_batches that have finished, and returns how many. Waits up to
 * @timeout_ms for the first, if any is under way; a negative one has no limit.
 */
KVP_API KVP_MUST_CHECK int kvp_block_queue_reap(struct kvp_block_queue *queue,
						struct kvp_block_batch **batches,
						uint32_t max_batches, int32_t timeout_ms);

#ifdef __cplusplus
}
#endif

#endif
