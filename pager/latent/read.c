/* read.c - copy latent tokens out as attention sees them. */
#include "pager/read.h"

#include "pager/latent/latent.h"
#include "pager/scan.h"

struct reader {
	struct kvp_executor executor;
	struct kvp_order order;
	struct kvp_feed feed;
	struct kvp_converter converter;
	void *page; /* through which rows change their type and their memory */
};

static void carve(struct reader *reader, struct kvp_carving *carving,
		  const struct kvp_layout *layout)
{
	kvp_feed_carve(&reader->feed, carving, 1);
	kvp_converter_carve(&reader->converter, carving, layout->page_tokens, KVP_NR_HALVES);
	reader->page = kvp_carve(carving, kvp_page_bytes(layout, KVP_FORMAT_F32));
}

static int copy_head(struct reader *reader, const struct kvp_layout *layout, uint32_t head,
		     const struct kvp_page_io *out)
{
	struct kvp_backend *backend = reader->converter.seq->pager->backend;
	struct kvp_page_io in = *out;
	int err;

	in.keys = kvp_rows_at(reader->converter.dense[KVP_KEYS], 0, head);
	in.values = kvp_rows_at(reader->converter.dense[KVP_VALUES], 0, head);
	err = backend->ops->store(backend, &reader->order, layout, &in, 1);
	return err ? err : backend->ops->load(backend, &reader->order, layout, out, 1);
}

static int read_pages(struct reader *reader, const struct kvp_layout *layout, uint32_t first_head,
		      uint32_t nr_heads, const struct kvp_reading *reading)
{
	const struct kvp_converter *converter = &reader->converter;
	int err = 0;

	for (uint32_t done = 0; !err && done < reading->nr_tokens; done += layout->page_tokens) {
		const uint32_t count = kvp_min(reading->nr_tokens - done, layout->page_tokens);

		err = kvp_feed_read(&reader->feed, reading->first + done, count,
				    converter->latents[KVP_KEYS], converter->latents[KVP_VALUES],
				    &reader->order);
		if (!err)
			err = kvp_converter_expand(converter, reading->first + done, count);
		for (uint32_t i = 0; !err && i < nr_heads; i++)
			err = copy_head(reader, layout, first_head + i,
					&(struct kvp_page_io){
						reader->page, KVP_FORMAT_F32, 0, count,
						kvp_optional_rows_at(reading->keys, done, i),
						kvp_optional_rows_at(reading->values, done, i) });
	}
	return err;
}

int kvp_latent_read(struct kvp_seq *seq, uint32_t layer, uint32_t first_head, uint32_t nr_heads,
		    const struct kvp_reading *reading)
{
	const struct kvp_layout *layout = &seq->model->layers[layer].layout;
	struct kvp_pager *pager = seq->pager;
	struct reader reader = {
		.executor = { .nr_threads = 1 },
		.order = kvp_seq_order(seq, reading->keys.on_device || reading->values.on_device),
		.feed = kvp_feed_of(seq->latent, layer, reading->first + reading->nr_tokens),
		.converter = { seq, layer, &reader.executor, .order = &reader.order },
	};
	struct kvp_carving carving = { 0 };
	struct kvp_scratch scratch;
	int err;

	carve(&reader, &carving, layout);
	err = kvp_state_get(pager, &reader.order, carving.len_bytes, &scratch);
	if (err)
		return err;
	carve(&reader, &(struct kvp_carving){ scratch.data, 0 }, layout);
	pthread_mutex_unlock(&pager->lock);
	err = read_pages(&reader, layout, first_head, nr_heads, reading);
	pthread_mutex_lock(&pager->lock);
	kvp_feed_close(&reader.feed);
	kvp_state_put(pager, &reader.order, &scratch);
	return kvp_reading_is_for_host(reading) ? kvp_order_complete(pager, &reader.order, err) :
						  err;
}
