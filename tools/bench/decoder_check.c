/* decoder_check.c - compare a decoder's output with attention in double precision. */
#include <errno.h>

#include "base/error.h"
#include "base/half.h"
#include "base/util.h"
#include "tools/bench/decoder.h"
#include "tools/load/reference.h"

/* Rounding to bf16 takes 0.2%. Leaving out one page of 32k tokens would take about 3%. */
#define TOLERANCE 0.01

/* Floats hold quantized pages without rounding them again. */
static const struct kvp_geometry geometry = {
	.dtype = KVP_F32,
	.nr_layers = 1,
	.nr_q_heads = KVP_DECODER_Q_HEADS,
	.nr_kv_heads = KVP_DECODER_KV_HEADS,
	.key_dim = KVP_DECODER_DIM,
	.value_dim = KVP_DECODER_DIM,
};

struct heads {
	float rows[KVP_DECODER_Q_HEADS * KVP_DECODER_DIM];
};

static struct heads widen(const struct kvp_decoder *decoder, const uint16_t *halves)
{
	struct heads heads;

	for (size_t i = 0; i < ARRAY_SIZE(heads.rows); i++)
		heads.rows[i] = decoder->spec.dtype == KVP_F16 ? kvp_f16_to_float(halves[i]) :
								 kvp_bf16_to_float(halves[i]);
	return heads;
}

static int attend_again(const struct kvp_decoder *decoder, struct kvp_reference *reference,
			struct kvp_piece *piece)
{
	struct kvp_span rest = { .nr_tokens = decoder->spec.nr_tokens,
				 .nr_heads = KVP_DECODER_KV_HEADS };
	const struct heads queries = widen(decoder, decoder->latest.queries.data);
	struct kvp_span part;
	int err = 0;

	piece->keys.dtype = piece->values.dtype = geometry.dtype;
	kvp_reference_begin(reference, queries.rows);
	while (!err && kvp_span_next(&rest, piece, &part)) {
		err = kvp_seq_read(decoder->latest.seq, 0, part.first, part.nr_tokens, &piece->keys,
				   &piece->values);
		if (!err)
			kvp_reference_add(reference, &part, piece);
	}
	return err;
}

static int compare(const struct kvp_decoder *decoder, const struct kvp_reference *reference)
{
	const struct heads output = widen(decoder, decoder->latest.output.data);

	for (uint32_t head = 0; head < KVP_DECODER_Q_HEADS; head++) {
		double error = kvp_reference_relative_error(
			reference, head, output.rows + (size_t)head * KVP_DECODER_DIM);

		if (error > TOLERANCE)
			return kvp_fail(-EIO, "attention is wrong: query head %u is off by %.2g%%",
					head, 100 * error);
	}
	return 0;
}

int kvp_decoder_check(const struct kvp_decoder *decoder)
{
	struct kvp_reference reference = { 0 };
	struct kvp_piece piece = { 0 };
	int err;

	if (kvp_reference_init(&reference, &geometry) || kvp_piece_init(&piece, &geometry))
		err = kvp_fail(-ENOMEM, "out of memory for the benchmark");
	else
		err = attend_again(decoder, &reference, &piece);
	if (!err)
		err = compare(decoder, &reference);
	kvp_piece_destroy(&piece);
	kvp_reference_destroy(&reference);
	return err;
}
