/* attention.c - the attention hooks: give each unit what its kernels need on the device. */
#include <stdlib.h>

#include "kernels/rope_turn.h"
#include "pager/cuda/memory.h"
#include "pager/cuda/rows.h"
#include "pager/cuda/tables.h"
#include "pager/cuda/upload.h"
#include "pager/cuda/work.h"

/* One hook's units, as the caller gave them and as the kernels get them. */
struct call {
	struct kvp_op op;
	struct kvp_attn attn;
	const struct kvp_attn_piece *given_pieces; /* or else */
	const struct kvp_attn_unit *given_units;
	struct kvp_attn_unit *units;
	uint32_t nr_units;
};

static const struct kvp_attn_unit *given(const struct call *call, uint32_t index)
{
	return call->given_pieces ? call->given_pieces[index].unit : &call->given_units[index];
}

static struct kvp_shape shape_of(const struct call *call, const struct kvp_attn_unit *unit,
				 uint32_t dim)
{
	return (struct kvp_shape){ unit->nr_queries, call->attn.group, dim };
}

static size_t visible_bytes(const struct kvp_attn_unit *unit)
{
	return unit->first_visible ? unit->nr_queries * sizeof(*unit->first_visible) : 0;
}

static size_t sink_bytes(const struct call *call, const struct kvp_attn_unit *unit)
{
	return unit->sink_logits ? call->attn.group * sizeof(*unit->sink_logits) : 0;
}

static size_t mask_operand_bytes(const struct call *call, const struct kvp_attn_unit *unit)
{
	return kvp_operand_bytes(visible_bytes(unit)) + kvp_operand_bytes(sink_bytes(call, unit));
}

/* Sends @from as an operand, unless an earlier failure stands. Returns its place. */
static void *send(struct call *call, const void *from, size_t len_bytes, cudaError_t *error)
{
	void *operand = kvp_op_operand(&call->op, len_bytes);

	if (!*error)
		*error = kvp_op_send(&call->op, operand, from, len_bytes);
	return operand;
}

/* The heads of a sequence share first_visible, and the sequences share a head's sinks. */
static cudaError_t send_masks(struct call *call, uint32_t index)
{
	const struct kvp_attn_unit *own = given(call, index);
	struct kvp_attn_unit *unit = &call->units[index];
	cudaError_t error = cudaSuccess;

	if (!own->first_visible && !own->sink_logits)
		return cudaSuccess;
	unit->first_visible = NULL;
	unit->sink_logits = NULL;
	for (uint32_t i = 0; i < index; i++) {
		const struct kvp_attn_unit *other = given(call, i);

		if (other->first_visible == own->first_visible &&
		    other->nr_queries >= own->nr_queries)
			unit->first_visible = call->units[i].first_visible;
		if (other->sink_logits == own->sink_logits)
			unit->sink_logits = call->units[i].sink_logits;
	}
	if (own->first_visible && !unit->first_visible)
		unit->first_visible = send(call, own->first_visible, visible_bytes(own), &error);
	if (own->sink_logits && !unit->sink_logits)
		unit->sink_logits = send(call, own->sink_logits, sink_bytes(call, own), &error);
	return error;
}

static cudaError_t begin(struct call *call, struct kvp_backend *backend, struct kvp_order *order,
			 const struct kvp_attn *attn, uint32_t nr_units)
{
	call->attn = *attn;
	call->nr_units = nr_units;
	call->units = malloc(nr_units * sizeof(*call->units));
	for (uint32_t i = 0; call->units && i < nr_units; i++)
		call->units[i] = *given(call, i);
	return kvp_first_failure(kvp_op_begin(&call->op, backend, order, KVP_OP_STAGING),
				 call->units ? cudaSuccess : cudaErrorMemoryAllocation);
}

static int end(struct call *call, cudaError_t error)
{
	int err = kvp_op_end(&call->op, error, "attend");

	free(call->units);
	return err;
}

static cudaError_t send_inputs(struct call *call)
{
	size_t rope_bytes = call->attn.rope ? kvp_rope_bytes(call->attn.rope->nr_pairs) : 0;
	size_t len_bytes = kvp_operand_bytes(rope_bytes);
	uint32_t dim = call->attn.layout.key_dim;
	struct kvp_attn_unit *unit;
	cudaError_t error;

	for (unit = call->units; unit < call->units + call->nr_units; unit++)
		len_bytes += mask_operand_bytes(call, unit) +
			     kvp_rows_operand_bytes(&unit->queries, shape_of(call, unit, dim));
	error = kvp_op_reserve(&call->op, len_bytes);
	if (!error && rope_bytes)
		call->attn.rope = send(call, call->attn.rope, rope_bytes, &error);
	for (unit = call->units; !error && unit < call->units + call->nr_units; unit++) {
		error = send_masks(call, unit - call->units);
		if (!error)
			error = kvp_rows_send(&call->op, &unit->queries, shape_of(call, unit, dim));
	}
	return error;
}

static cudaError_t fold_pieces(struct call *call, const struct kvp_refresh *refreshes)
{
	struct kvp_attn_piece *pieces = malloc(call->nr_units * sizeof(*pieces));
	cudaError_t error = pieces ? send_inputs(call) : cudaErrorMemoryAllocation;

	for (uint32_t i = 0; !error && i < call->nr_units; i++) {
		pieces[i] = call->given_pieces[i];
		pieces[i].unit = &call->units[i];
		error = kvp_table_refresh(&call->op, &call->attn.layout, &refreshes[i], &pieces[i]);
	}
	if (!error)
		error = kvp_op_flush(&call->op);
	if (!error)
		error = kvp_cuda_accumulate(&call->op.queue, &call->attn, pieces, call->nr_units);
	free(pieces);
	return error;
}

int kvp_gpu_accumulate(struct kvp_backend *backend, struct kvp_order *order,
		       const struct kvp_attn *attn, const struct kvp_executor *executor,
		       const struct kvp_attn_piece *pieces, const struct kvp_refresh *refreshes,
		       uint32_t nr_pieces)
{
	struct call call;
	cudaError_t error;

	(void)executor;
	if (!nr_pieces)
		return 0;
	call.given_pieces = pieces;
	error = begin(&call, backend, order, attn, nr_pieces);
	return end(&call, error ? error : fold_pieces(&call, refreshes));
}

/* What a unit writes beside its output, where that is in host memory. */
struct extras {
	struct kvp_rows log_sum_exp; /* [nr_queries][1][group] */
	struct kvp_shape shape;
	size_t nr_pages;
	size_t nr_tokens;
};

static struct extras extras_of(const struct call *call, const struct kvp_attn_unit *unit)
{
	size_t nr_tokens = kvp_min((size_t)unit->end_page * call->attn.layout.page_tokens,
				   unit->position + unit->nr_queries);

	if (unit->output.on_device)
		return (struct extras){ 0 };
	return (struct extras){
		{ unit->log_sum_exp, unit->log_sum_exp_pitch, .format = KVP_FORMAT_F32 },
		{ unit->nr_queries, 1, call->attn.group },
		unit->page_mass ? unit->end_page : 0,
		unit->token_mass ? nr_tokens : 0,
	};
}

static struct kvp_shape output_of(const struct call *call, const struct kvp_attn_unit *unit)
{
	return shape_of(call, unit, call->attn.layout.value_dim);
}

static size_t output_operand_bytes(const struct call *call, const struct kvp_attn_unit *unit)
{
	struct extras extras = extras_of(call, unit);

	return kvp_rows_operand_bytes(&unit->output, output_of(call, unit)) +
	       kvp_rows_operand_bytes(&extras.log_sum_exp, extras.shape) +
	       kvp_operand_bytes(extras.nr_pages * sizeof(float)) +
	       kvp_operand_bytes(extras.nr_tokens * sizeof(float));
}

/* The masses start as zeros, and are added to the host's afterwards. */
static cudaError_t stand_in_for_outputs(struct call *call, struct kvp_attn_unit *unit)
{
	struct extras extras = extras_of(call, unit);
	cudaError_t error = cudaSuccess;

	if (unit->output.on_device)
		return cudaSuccess;
	kvp_rows_stand_in(&call->op, &unit->output, output_of(call, unit));
	kvp_rows_stand_in(&call->op, &extras.log_sum_exp, extras.shape);
	unit->log_sum_exp = extras.log_sum_exp.data;
	unit->log_sum_exp_pitch = call->attn.group;
	if (unit->page_mass)
		unit->page_mass = send(call, NULL, extras.nr_pages * sizeof(float), &error);
	if (unit->token_mass)
		unit->token_mass = send(call, NULL, extras.nr_tokens * sizeof(float), &error);
	return error;
}

static cudaError_t download_unit(struct call *call, struct kvp_download *download, uint32_t index)
{
	const struct kvp_attn_unit *to = given(call, index), *from = &call->units[index];
	struct kvp_rows sums = { from->log_sum_exp, from->log_sum_exp_pitch,
				 .format = KVP_FORMAT_F32 };
	struct extras extras = extras_of(call, to);
	cudaError_t error =
		kvp_download_rows(download, &to->output, &from->output, output_of(call, to));

	if (!error)
		error = kvp_download_rows(download, &extras.log_sum_exp, &sums, extras.shape);
	if (!error)
		error = kvp_download_add(download, to->page_mass, from->page_mass, extras.nr_pages);
	if (!error)
		error = kvp_download_add(download, to->token_mass, from->token_mass,
					 extras.nr_tokens);
	return error;
}

static cudaError_t download_outputs(struct call *call)
{
	struct kvp_download download;
	cudaError_t error = kvp_download_begin(&download, &call->op);

	for (uint32_t i = 0; !error && i < call->nr_units; i++)
		error = download_unit(call, &download, i);
	kvp_download_end(&download);
	return error;
}

static cudaError_t finish_units(struct call *call)
{
	size_t mask_bytes = 0, output_bytes = 0;
	cudaError_t error;

	for (uint32_t i = 0; i < call->nr_units; i++) {
		mask_bytes += mask_operand_bytes(call, &call->units[i]);
		output_bytes += output_operand_bytes(call, &call->units[i]);
	}
	error = kvp_op_reserve(&call->op, mask_bytes + output_bytes);
	for (uint32_t i = 0; !error && i < call->nr_units; i++) {
		error = send_masks(call, i);
		if (!error)
			error = stand_in_for_outputs(call, &call->units[i]);
	}
	if (!error)
		error = kvp_op_flush(&call->op);
	if (!error)
		error = kvp_cuda_finish(&call->op.queue, &call->attn, call->units, call->nr_units);
	return error || !output_bytes ? error : download_outputs(call);
}

int kvp_gpu_finish(struct kvp_backend *backend, struct kvp_order *order,
		   const struct kvp_attn *attn, const struct kvp_executor *executor,
		   const struct kvp_attn_unit *units, uint32_t nr_units)
{
	struct call call;
	cudaError_t error;

	(void)executor;
	if (!nr_units)
		return 0;
	call.given_pieces = NULL;
	call.given_units = units;
	error = begin(&call, backend, order, attn, nr_units);
	return end(&call, error ? error : finish_units(&call));
}
