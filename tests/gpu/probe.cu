/*
 * probe.cu - run the probes, on a GPU or on the emulator, and check what they give.
 *
 * "probe write FILE" saves the results too, and "probe compare FILE" also checks them
 * against those that another build has saved.
 */
#include <stdio.h>
#include <stdlib.h>

#include "tests/gpu/probes.cuh"

constexpr int NR_ROUNDS = 8;

struct probe {
	const char *name;
	void (*kernel)(const inputs *in, outputs *out);
	void (*expect)(const inputs &in, int lane, uint32_t *out);
	bool bf16;
	/* How far results that are floats may be off. With neither, bits must match. */
	double absolute, relative;
};

/* Tensor cores cut their sums short at about 2^-23 of the largest term, which is below 8. */
static const probe probes[] = {
	{ "cp.async", probe_copy, expect_copy, false, 0, 0 },
	{ "ldmatrix.trans", probe_load, expect_load, false, 0, 0 },
	{ "movmatrix", probe_transpose, expect_transpose, false, 0, 0 },
	{ "mma f16", probe_mma<false>, expect_mma<false>, false, 2e-5, 0 },
	{ "mma bf16", probe_mma<true>, expect_mma<true>, true, 2e-5, 0 },
	{ "ex2", probe_exp2, expect_exp2, false, 0, 5e-7 },
	{ "lop3", probe_and_or, expect_and_or, false, 0, 0 },
	{ "shuffles", probe_shuffles, expect_shuffles, false, 0, 0 },
	{ "votes and bits", probe_bits, expect_bits, false, 0, 0 },
	{ "half arithmetic", probe_halves, expect_halves, false, 0, 0 },
};

static void check(cudaError_t error)
{
	if (error) {
		fprintf(stderr, "probe: %s\n", cudaGetErrorString(error));
		exit(1);
	}
}

static inputs random_inputs(uint64_t seed, bool bf16)
{
	auto narrow = bf16 ? kvp_float_to_bf16 : kvp_float_to_f16;
	auto draw = [&] { return (float)(4 * kvp_random_unit(&seed) - 2); };
	inputs in;

	for (int i = 0; i < 8 * NR_LANES; i++)
		set_half(in.a, i, narrow(draw()));
	for (int i = 0; i < 4 * NR_LANES; i++)
		set_half(in.b, i, narrow(draw()));
	for (float4 &sums : in.d)
		sums = { draw(), draw(), draw(), draw() };
	return in;
}

static outputs run(const probe &which, const inputs &in)
{
	inputs *device_in;
	outputs *device_out, out;

	check(cudaMalloc(&device_in, sizeof(in)));
	check(cudaMalloc(&device_out, sizeof(out)));
	check(cudaMemcpyAsync(device_in, &in, sizeof(in), cudaMemcpyHostToDevice, nullptr));
	check(cudaMemsetAsync(device_out, 0, sizeof(out), nullptr));
	check(kvp_launch(which.kernel, 1, NR_LANES, sizeof(in), nullptr, device_in, device_out));
	check(cudaMemcpyAsync(&out, device_out, sizeof(out), cudaMemcpyDeviceToHost, nullptr));
	check(cudaStreamSynchronize(nullptr));
	check(cudaFree(device_in));
	check(cudaFree(device_out));
	return out;
}

static bool agree(const probe &which, const outputs &got, const outputs &wanted, const char *source)
{
	for (int i = 0; i < 4 * NR_LANES; i++) {
		uint32_t ours = got.of[i / 4][i % 4], theirs = wanted.of[i / 4][i % 4];
		double value = kvp_float_from_bits(theirs);

		if (ours == theirs || fabs(kvp_float_from_bits(ours) - value) <
					      which.absolute + which.relative * fabs(value))
			continue;
		printf("%s: word %d of lane %d is %#x, but %#x %s\n", which.name, i % 4, i / 4,
		       ours, theirs, source);
		return false;
	}
	return true;
}

static bool passes(const probe &which, uint64_t seed, FILE *to_write, FILE *to_compare)
{
	inputs in = random_inputs(seed, which.bf16);
	outputs got = run(which, in), expected = {}, saved;

	for (int lane = 0; lane < NR_LANES; lane++)
		which.expect(in, lane, expected.of[lane]);
	if ((to_write && fwrite(&got, sizeof(got), 1, to_write) != 1) ||
	    (to_compare && fread(&saved, sizeof(saved), 1, to_compare) != 1)) {
		fprintf(stderr, "probe: the file is cut short\n");
		exit(1);
	}
	return agree(which, got, expected, "was expected") &&
	       (!to_compare || agree(which, got, saved, "was saved"));
}

int main(int argc, char **argv)
{
	bool writes = argc == 3 && strcmp(argv[1], "write") == 0;
	bool compares = argc == 3 && strcmp(argv[1], "compare") == 0;
	FILE *file = writes || compares ? fopen(argv[2], writes ? "wb" : "rb") : nullptr;
	int nr_passed = 0, nr_failed = 0;

	if (argc > 1 && !file) {
		fprintf(stderr, "usage: probe [write|compare FILE], with a FILE that opens\n");
		return 2;
	}
	for (const probe &which : probes) {
		bool passed = true;

		for (int seed = 0; seed < NR_ROUNDS; seed++)
			passed &= passes(which, seed, writes ? file : nullptr,
					 compares ? file : nullptr);
		(passed ? nr_passed : nr_failed)++;
	}
	printf("%d probes passed, %d failed\n", nr_passed, nr_failed);
	return (file && fclose(file)) || nr_failed;
}
