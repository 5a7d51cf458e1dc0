/*
 * blocks.c - cache a prompt's blocks, for an engine that keeps its own attention.
 *
 *	cc blocks.c $(pkg-config --cflags --libs kvpager) -o blocks
 *	./blocks kv-store	# computes the blocks
 *	./blocks kv-store	# finds them on disk
 */
#include <stdio.h>

#include <kvpager.h>

#define BLOCKS 4
#define BLOCK_TOKENS 16
#define BLOCK_BYTES 65536

static int32_t token_ids[BLOCKS * BLOCK_TOKENS];
static uint8_t keys[BLOCKS][KVP_CHAIN_KEY_BYTES];
static char kv[BLOCKS][BLOCK_BYTES];

static int serve(struct kvp_namespace *space)
{
	struct kvp_segment segments[BLOCKS];
	struct kvp_block_item items[BLOCKS];
	struct kvp_block_batch batch =
		KVP_INIT(kvp_block_batch, .op = KVP_BLOCK_PROBE, .flags = KVP_BLOCKS_CHAIN,
			 .space = space, .items = items, .nr_items = BLOCKS);
	int err = kvp_chain_keys(NULL, NULL, token_ids, BLOCKS * BLOCK_TOKENS, BLOCK_TOKENS, *keys);

	if (err)
		return err;
	for (int i = 0; i < BLOCKS; i++) {
		segments[i] = (struct kvp_segment){ kv[i], BLOCK_BYTES };
		items[i] = (struct kvp_block_item)KVP_INIT(
			kvp_block_item, .key = { keys[i], KVP_CHAIN_KEY_BYTES },
			.segments = &segments[i], .nr_segments = 1);
	}
	err = kvp_blocks_run(&batch);
	if (err)
		return err;

	/* A block may have gone since the probe, so the get's count is the one to trust. */
	batch.op = KVP_BLOCK_GET;
	batch.nr_items = batch.nr_leading;
	err = kvp_blocks_run(&batch);
	if (err)
		return err;
	printf("%u of %d blocks were cached\n", batch.nr_leading, BLOCKS);

	/* An engine computes the other blocks here. The put skips those that are cached. */
	batch.op = KVP_BLOCK_PUT;
	batch.nr_items = BLOCKS;
	return kvp_blocks_run(&batch);
}

int main(int argc, char **argv)
{
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = 64 << 20,
					    .disk_dir = argc > 1 ? argv[1] : "kv-store");
	/* A real engine gives a digest of its weights. */
	struct kvp_namespace_desc identity =
		KVP_INIT(kvp_namespace_desc, .weights = { "toy", 3 },
			 .layout = { "f16 [layer][2][token][head]", 27 });
	struct kvp_pager *pager = NULL;
	struct kvp_namespace *space;
	int err = kvp_pager_open(&config, &pager);

	if (!err)
		err = kvp_namespace_open(pager, &identity, &space);
	if (!err)
		err = serve(space);
	if (err)
		fprintf(stderr, "blocks: %s\n", kvp_last_error());
	kvp_pager_close(pager);
	return err != 0;
}
