/* deferred_kernels.c - the deferred backend's hooks that run the CPU's kernels. */
#include "tests/support/deferred_kernels.h"

#include "kernels/kernel.h"
#include "kernels/rope_pair.h"

static const struct kvp_executor serial = { .nr_threads = 1 };

struct kernel_work {
	struct work work;
	const struct kvp_kernel *kernel;
	struct kvp_attn attn;
	union {
		struct kvp_page_io io;
		struct kvp_move move;
		struct kvp_product product;
		struct kvp_turning turning;
		struct kvp_merger merger;
		struct {
			struct kvp_attn_unit unit;
			struct kvp_attn_piece piece;
		};
	};
};

static struct kernel_work *create(struct kvp_backend *backend, const struct kvp_layout *layout,
				  void (*run)(struct work *work))
{
	struct kernel_work *own = work_create(sizeof(*own), run);

	own->kernel = deferred_of(backend)->kernel;
	if (layout)
		own->attn.layout = *layout;
	return own;
}

static struct kernel_work *own_of(struct work *work)
{
	return container_of(work, struct kernel_work, work);
}

static void check_rows(const struct kvp_order *order, struct kvp_rows rows)
{
	require_msg(!rows.data || !rows.on_device || order->queue == KVP_QUEUE_CALLER ||
			    device_kind(rows.data, 0) != MEMORY_GUEST,
		    "the caller's rows are used outside its stream");
}

/* Of [@nr_tokens][@nr_heads][@dim]. Those of the host stay as they are. */
static void resolve_rows(struct kvp_rows *rows, uint32_t nr_tokens, uint32_t nr_heads, uint32_t dim)
{
	if (!rows->data || !rows->on_device)
		return;
	device_reach(kvp_rows_at(*rows, nr_tokens - 1, nr_heads - 1).data,
		     dim * kvp_format_bytes(rows->format));
	rows->data = device_reach(rows->data, dim * kvp_format_bytes(rows->format));
}

/* For rows that work reads. The host's are copied, dense. */
static void consume_rows(struct work *work, const struct kvp_order *order, struct kvp_rows *rows,
			 const uint32_t shape[3])
{
	size_t row_bytes = shape[2] * kvp_format_bytes(rows->format);
	size_t nr_rows = (size_t)shape[0] * shape[1];
	char *dense;

	require(rows->data);
	check_rows(order, *rows);
	if (rows->on_device)
		return;
	dense = test_alloc(nr_rows, row_bytes);
	for (size_t row = 0; row < nr_rows; row++)
		memcpy(dense + row * row_bytes,
		       kvp_rows_at(*rows, (int64_t)(row / shape[1]), (int64_t)(row % shape[1]))
			       .data,
		       row_bytes);
	*rows = (struct kvp_rows){ work_snapshot(work, dense, nr_rows * row_bytes),
				   (int64_t)shape[1] * shape[2], shape[2], rows->format, false };
	free(dense);
}

/* The device's copy, which lives until it is forgotten. */
static struct kvp_scales *copy_of(struct kvp_backend *backend, const struct kvp_scales *given)
{
	struct kvp_scales *scales = (struct kvp_scales *)given, *copy;

	if (!scales)
		return NULL;
	device_lock();
	if (!scales->copy) {
		copy = test_alloc(0, scales->len_bytes);
		copy->len_bytes = scales->len_bytes;
		memcpy(copy->halves, scales->halves, scales->len_bytes - sizeof(*scales));
		scales->copy = copy;
		deferred_of(backend)->counters.table_upload_bytes += scales->len_bytes;
	}
	copy = scales->copy;
	device_unlock();
	return copy;
}

static void resolve_io(struct kernel_work *own)
{
	const struct kvp_layout *layout = &own->attn.layout;

	own->io.page = device_reach(own->io.page, kvp_page_bytes(layout, own->io.format));
	resolve_rows(&own->io.keys, own->io.nr_slots, 1, layout->key_dim);
	resolve_rows(&own->io.values, own->io.nr_slots, 1, layout->value_dim);
}

static void run_store(struct work *work)
{
	resolve_io(own_of(work));
	kvp_page_store(&own_of(work)->attn.layout, &own_of(work)->io);
}

static int deferred_store(struct kvp_backend *backend, struct kvp_order *order,
			  const struct kvp_layout *layout, const struct kvp_page_io *ios,
			  uint32_t nr_ios)
{
	int err = deferred_admit(backend);

	for (const struct kvp_page_io *io = ios; !err && io < ios + nr_ios; io++) {
		struct kernel_work *own = create(backend, layout, run_store);

		own->io = *io;
		consume_rows(&own->work, order, &own->io.keys,
			     (uint32_t[]){ io->nr_slots, 1, layout->key_dim });
		consume_rows(&own->work, order, &own->io.values,
			     (uint32_t[]){ io->nr_slots, 1, layout->value_dim });
		device_submit(order, &own->work);
	}
	return err;
}

static void run_load(struct work *work)
{
	resolve_io(own_of(work));
	kvp_page_load(&own_of(work)->attn.layout, &own_of(work)->io);
}

static int deferred_load(struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_layout *layout, const struct kvp_page_io *ios,
			 uint32_t nr_ios)
{
	int err = deferred_admit(backend);

	for (const struct kvp_page_io *io = ios; !err && io < ios + nr_ios; io++) {
		struct kernel_work *own = create(backend, layout, run_load);

		check_rows(order, io->keys);
		check_rows(order, io->values);
		own->io = *io;
		device_submit(order, &own->work);
	}
	return err;
}

static void run_move(struct work *work)
{
	const struct kvp_layout *layout = &own_of(work)->attn.layout;
	struct kvp_move *move = &own_of(work)->move;
	size_t nr_errors = 0;

	move->from.data =
		device_reach(move->from.data, kvp_coded_page_bytes(layout, move->from.format));
	move->to.data = device_reach(move->to.data, kvp_coded_page_bytes(layout, move->to.format));
	for (uint32_t i = 0; i < move->nr_tokens; i++)
		nr_errors = kvp_max(nr_errors, move->to_slots[i] + 1);
	if (move->errors)
		move->errors = device_reach(move->errors, nr_errors * sizeof(*move->errors));
	kvp_page_move(own_of(work)->kernel, layout, move);
}

static void check_moves(const struct kvp_move *moves, uint32_t nr_moves)
{
	for (uint32_t i = 0; i < nr_moves; i++) {
		for (uint32_t k = 0; k < nr_moves; k++) {
			require_msg(moves[k].from.data != moves[i].to.data,
				    "a move reads a page that its batch writes");
			require_msg(k <= i || moves[k].to.data != moves[i].to.data ||
					    moves[k - 1].to.data == moves[i].to.data,
				    "moves into one page are not neighbours");
		}
	}
}

static int deferred_move(struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_layout *layout, const struct kvp_move *moves,
			 uint32_t nr_moves)
{
	int err = deferred_admit(backend);

	check_moves(moves, nr_moves);
	for (const struct kvp_move *move = moves; !err && move < moves + nr_moves; move++) {
		struct kernel_work *own = create(backend, layout, run_move);

		own->move = *move;
		own->move.from.scales = copy_of(backend, move->from.scales);
		own->move.to.scales = copy_of(backend, move->to.scales);
		device_submit(order, &own->work);
	}
	return err;
}

static struct kernel_work *create_for(struct kvp_backend *backend, const struct kvp_attn *attn,
				      const struct kvp_attn_unit *unit,
				      void (*run)(struct work *work))
{
	struct kernel_work *own = create(backend, &attn->layout, run);

	own->attn = *attn;
	own->attn.rope = NULL;
	own->unit = *unit;
	own->unit.first_visible =
		work_snapshot(&own->work, unit->first_visible, unit->nr_queries * sizeof(uint32_t));
	own->unit.sink_logits =
		work_snapshot(&own->work, unit->sink_logits, attn->group * sizeof(float));
	return own;
}

static void resolve_state(struct kernel_work *own)
{
	own->unit.state =
		device_reach(own->unit.state, kvp_attn_state_bytes(&own->attn, &own->unit));
}

static void run_accumulate(struct work *work)
{
	struct kernel_work *own = own_of(work);
	struct kvp_page_ref *refs = (struct kvp_page_ref *)own->piece.pages;

	for (struct kvp_page_ref *ref = refs; ref < refs + own->piece.nr_pages; ref++)
		ref->data = device_reach(ref->data,
					 kvp_coded_page_bytes(&own->attn.layout, ref->format));
	resolve_state(own);
	resolve_rows(&own->unit.queries, own->unit.nr_queries, own->attn.group,
		     own->attn.layout.key_dim);
	kvp_attn_accumulate(&own->attn, own->kernel, &serial, &own->piece, 1);
}

static void consume_piece(struct kvp_backend *backend, struct kernel_work *own,
			  const struct kvp_attn_piece *piece)
{
	size_t nr_pages = piece->nr_pages;
	size_t column_bytes = nr_pages * own->attn.layout.page_tokens * sizeof(uint32_t);
	struct kvp_page_extra *extras =
		work_snapshot(&own->work, piece->extras, nr_pages * sizeof(*extras));

	for (size_t i = 0; extras && i < nr_pages; i++)
		extras[i].scales = copy_of(backend, extras[i].scales);
	own->piece = (struct kvp_attn_piece){
		.unit = &own->unit,
		.pages = work_snapshot(&own->work, piece->pages, nr_pages * sizeof(*piece->pages)),
		.first_page = piece->first_page,
		.nr_pages = nr_pages,
		.extras = extras,
		.positions = work_snapshot(&own->work, piece->positions, column_bytes),
		.shifts = work_snapshot(&own->work, piece->shifts, column_bytes),
	};
}

static int deferred_accumulate(struct kvp_backend *backend, struct kvp_order *order,
			       const struct kvp_attn *attn, const struct kvp_executor *executor,
			       const struct kvp_attn_piece *pieces,
			       const struct kvp_refresh *refreshes, uint32_t nr_pieces)
{
	int err = deferred_admit(backend);

	(void)executor;
	for (const struct kvp_attn_piece *piece = pieces; !err && piece < pieces + nr_pieces;
	     piece++) {
		struct kernel_work *own = create_for(backend, attn, piece->unit, run_accumulate);

		device_lock();
		deferred_refresh(deferred_of(backend), piece, &refreshes[piece - pieces],
				 attn->layout.page_tokens);
		device_unlock();
		consume_piece(backend, own, piece);
		consume_rows(
			&own->work, order, &own->unit.queries,
			(uint32_t[]){ own->unit.nr_queries, attn->group, attn->layout.key_dim });
		if (piece->shifts)
			own->attn.rope = work_snapshot(&own->work, attn->rope,
						       kvp_rope_bytes(attn->rope->nr_pairs));
		device_submit(order, &own->work);
	}
	return err;
}

static float *resolve_floats(const float *floats, size_t count)
{
	return floats ? device_reach(floats, count * sizeof(float)) : NULL;
}

static void run_finish(struct work *work)
{
	const struct kvp_attn *attn = &own_of(work)->attn;
	struct kvp_attn_unit *unit = &own_of(work)->unit;
	size_t nr_weights =
		kvp_unit_rows(attn, unit) * kvp_unit_pages(unit) * attn->layout.page_tokens;
	float *weights = resolve_floats(unit->weights, nr_weights);

	require_msg(weights || !unit->keeps_weights, "kept weights have nowhere to go");
	resolve_state(own_of(work));
	resolve_rows(&unit->output, unit->nr_queries, attn->group, attn->layout.value_dim);
	if (unit->output.on_device) {
		unit->log_sum_exp = resolve_floats(unit->log_sum_exp, attn->group);
		unit->page_mass = resolve_floats(unit->page_mass, unit->end_page);
		unit->token_mass = resolve_floats(unit->token_mass, 1);
	}
	unit->weights = NULL;
	kvp_attn_finish(attn, &serial, unit, 1);
	if (weights)
		memcpy(weights, kvp_attn_weights(attn, unit, 0), nr_weights * sizeof(float));
}

static int deferred_finish(struct kvp_backend *backend, struct kvp_order *order,
			   const struct kvp_attn *attn, const struct kvp_executor *executor,
			   const struct kvp_attn_unit *units, uint32_t nr_units)
{
	int err = deferred_admit(backend);

	(void)executor;
	for (uint32_t i = 0; !err && i < nr_units; i++) {
		check_rows(order, units[i].output);
		device_submit(order, &create_for(backend, attn, &units[i], run_finish)->work);
	}
	return err;
}

/* For rows that are the backend's, whatever they say. */
static struct kvp_rows own_rows(const struct kvp_order *order, struct kvp_rows rows)
{
	rows.format = KVP_FORMAT_F32;
	rows.on_device = true;
	check_rows(order, rows);
	return rows;
}

static void run_multiply(struct work *work)
{
	struct kvp_product *product = &own_of(work)->product;
	size_t nr_columns = (size_t)(product->nr_heads / product->group) * product->width;

	resolve_rows(&product->in, product->nr_tokens, product->nr_heads, product->depth);
	resolve_rows(&product->out, product->nr_tokens, product->nr_heads, product->width);
	product->matrix = resolve_floats(product->matrix, product->depth * nr_columns);
	product->bias = resolve_floats(product->bias, nr_columns);
	kvp_rows_multiply(own_of(work)->kernel, &serial, product);
}

static int deferred_multiply(struct kvp_backend *backend, struct kvp_order *order,
			     const struct kvp_executor *executor, const struct kvp_product *product)
{
	int err = deferred_admit(backend);
	struct kernel_work *own;

	(void)executor;
	if (err || !product->nr_tokens)
		return err;
	own = create(backend, NULL, run_multiply);
	own->product = *product;
	own->product.in = own_rows(order, product->in);
	own->product.out = own_rows(order, product->out);
	device_submit(order, &own->work);
	return 0;
}

static void run_turn(struct work *work)
{
	struct kvp_turning *turning = &own_of(work)->turning;

	resolve_rows(&turning->keys, turning->nr_tokens, turning->nr_heads,
		     2 * turning->rope->nr_pairs);
	kvp_rows_turn(own_of(work)->kernel, &serial, turning);
}

static int deferred_turn(struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_executor *executor, const struct kvp_turning *turning)
{
	int err = deferred_admit(backend);
	struct kernel_work *own;

	(void)executor;
	if (err || !turning->nr_tokens)
		return err;
	own = create(backend, NULL, run_turn);
	own->turning = *turning;
	own->turning.keys = own_rows(order, turning->keys);
	own->turning.rope =
		work_snapshot(&own->work, turning->rope, kvp_rope_bytes(turning->rope->nr_pairs));
	device_submit(order, &own->work);
	return 0;
}

static void run_merge(struct work *work)
{
	struct kvp_merger *merger = &own_of(work)->merger;
	size_t nr_rows = (size_t)merger->nr_queries * merger->nr_heads;

	for (struct kvp_partial *part = merger->parts; part < merger->parts + 2; part++) {
		part->output = resolve_floats(part->output, nr_rows * merger->dim);
		part->log_sum_exp = resolve_floats(part->log_sum_exp, nr_rows);
	}
	resolve_rows(&merger->output, merger->nr_queries, merger->nr_heads, merger->dim);
	if (merger->output.on_device)
		merger->log_sum_exp = resolve_floats(merger->log_sum_exp, nr_rows);
	kvp_rows_merge(merger);
}

static int deferred_merge(struct kvp_backend *backend, struct kvp_order *order,
			  const struct kvp_merger *merger)
{
	int err = deferred_admit(backend);
	struct kernel_work *own;

	if (err || !merger->nr_queries)
		return err;
	check_rows(order, merger->output);
	own = create(backend, NULL, run_merge);
	own->merger = *merger;
	device_submit(order, &own->work);
	return 0;
}

void deferred_add_kernels(struct kvp_backend_ops *ops)
{
	ops->store = deferred_store;
	ops->load = deferred_load;
	ops->move = deferred_move;
	ops->accumulate = deferred_accumulate;
	ops->finish = deferred_finish;
	ops->multiply = deferred_multiply;
	ops->turn = deferred_turn;
	ops->merge = deferred_merge;
}
