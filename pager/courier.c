/* courier.c - bring one call's rows from a device to DMA memory, in as few copies as it can. */
#include "pager/courier.h"

#include <string.h>

void kvp_courier_init(struct kvp_courier *courier, struct kvp_pager *pager, struct kvp_order order)
{
	courier->pager = pager;
	courier->order = order;
	kvp_list_init(&courier->letters);
	courier->err = 0;
	courier->nr_copies = 0;
}

int kvp_courier_flush(struct kvp_courier *courier, bool waits)
{
	struct kvp_backend *backend = courier->pager->backend;

	if (!courier->err && courier->nr_copies)
		courier->err = backend->ops->copy(backend, &courier->order, courier->copies,
						  courier->nr_copies);
	courier->nr_copies = 0;
	if (waits)
		courier->err = kvp_order_wait(backend, &courier->order, courier->err);
	return courier->err;
}

void kvp_courier_copy(struct kvp_courier *courier, void *to, const void *from, size_t len_bytes)
{
	if (courier->nr_copies == KVP_COURIER_COPIES)
		kvp_courier_flush(courier, false);
	courier->copies[courier->nr_copies++] = (struct kvp_copy){ to, from, len_bytes };
}

char *kvp_courier_fetch(struct kvp_courier *courier, char *to, struct kvp_rows *rows,
			uint32_t nr_tokens, uint32_t nr_heads, uint32_t dim)
{
	/* The copy has the source's order of axes, so that whatever is dense there is one piece. */
	bool by_head = nr_tokens > 1 && rows->token_stride == dim;
	uint32_t head_run = !by_head && rows->head_stride == dim ? nr_heads : 1;
	uint32_t token_run =
		by_head || (head_run == nr_heads && rows->token_stride == (int64_t)nr_heads * dim) ?
			nr_tokens :
			1;
	size_t run_bytes = (size_t)token_run * head_run * dim * kvp_format_bytes(rows->format);
	const struct kvp_rows from = *rows;

	*rows = (struct kvp_rows){ to, by_head ? dim : (int64_t)nr_heads * dim,
				   by_head ? (int64_t)nr_tokens * dim : dim, from.format, false };
	for (uint32_t token = 0; token < nr_tokens; token += token_run) {
		for (uint32_t head = 0; head < nr_heads; head += head_run) {
			void *run = kvp_rows_at(*rows, token, head).data;

			if (from.on_device)
				kvp_courier_copy(courier, run, kvp_rows_at(from, token, head).data,
						 run_bytes);
			else
				memcpy(run, kvp_rows_at(from, token, head).data, run_bytes);
		}
	}
	return to + kvp_rows_bytes(from, nr_tokens, nr_heads, dim);
}

void kvp_courier_post(struct kvp_courier *courier)
{
	kvp_list_for_each_safe(at, &courier->letters) {
		struct kvp_letter *letter = container_of(at, struct kvp_letter, link);

		kvp_letter_post(letter, &kvp_seq_mail(letter->seq)->news, courier->order.fence,
				courier->err);
	}
}
