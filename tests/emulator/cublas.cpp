/* cublas.cpp - the part of cuBLAS that the plug-in loads, and the dlopen() that finds it. */
#include <cublas_api.h>
#include <dlfcn.h>
#include <string.h>

#include <algorithm>
#include <vector>

#include "base/half.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/runtime.h"

struct cublasContext {
	int device;
	cudaStream_t stream;
	void *workspace;
	size_t workspace_bytes;
};

namespace emu
{

constexpr size_t WORKSPACE_ALIGNMENT = 256;

/* A batch of column-major matrices, with the shape that they have after any transposition. */
struct matrices {
	const void *base;
	cudaDataType type;
	int nr_rows, nr_columns, pitch;
	long long stride;
	bool transposed;

	size_t element_bytes() const
	{
		return type == CUDA_R_32F ? 4 : 2;
	}

	char *at(int batch, int row, int column) const
	{
		if (transposed)
			std::swap(row, column);
		return (char *)base + (batch * stride + (long long)column * pitch + row) *
					      (long long)element_bytes();
	}

	bool is_valid() const
	{
		return nr_rows >= 0 && nr_columns >= 0 &&
		       pitch >= std::max(1, transposed ? nr_columns : nr_rows) &&
		       (uintptr_t)base % element_bytes() == 0;
	}

	void check(int batch) const
	{
		if (nr_rows && nr_columns)
			need_reachable(at(batch, 0, 0),
				       at(batch, nr_rows - 1, nr_columns - 1) - at(batch, 0, 0) +
					       element_bytes(),
				       "a matrix product");
	}
};

static float read_element(const char *from, cudaDataType type)
{
	if (type == CUDA_R_32F)
		return *(const float *)from;
	return type == CUDA_R_16F ? kvp_f16_to_float(*(const uint16_t *)from) :
				    kvp_bf16_to_float(*(const uint16_t *)from);
}

static void write_element(char *to, cudaDataType type, float value)
{
	if (type == CUDA_R_32F)
		*(float *)to = value;
	else
		*(uint16_t *)to =
			type == CUDA_R_16F ? kvp_float_to_f16(value) : kvp_float_to_bf16(value);
}

static std::vector<float> widen(const matrices &from, int batch)
{
	std::vector<float> columns((size_t)from.nr_rows * from.nr_columns);
	float *next = columns.data();

	from.check(batch);
	for (int column = 0; column < from.nr_columns; column++)
		for (int row = 0; row < from.nr_rows; row++)
			*next++ = read_element(from.at(batch, row, column), from.type);
	return columns;
}

/* With a @beta of 0, C is not read. As with cuBLAS, the order of a sum depends on the @shape. */
static void multiply(const matrices &a, const matrices &b, const matrices &c, float alpha,
		     float beta, int batch, size_t shape)
{
	std::vector<float> left = widen(a, batch), right = widen(b, batch), sums;
	size_t m = c.nr_rows, k = a.nr_columns;

	c.check(batch);
	for (int column = 0; column < c.nr_columns; column++) {
		sums.assign(m, 0);
		for (size_t step = 0; step < k; step++) {
			const size_t i = (shape + step) % k;

			for (size_t row = 0; row < m; row++)
				sums[row] += left[i * m + row] * right[column * k + i];
		}
		for (size_t row = 0; row < m; row++) {
			char *to = c.at(batch, row, column);

			write_element(to, c.type,
				      alpha * sums[row] +
					      (beta ? beta * read_element(to, c.type) : 0));
		}
	}
}

static bool is_supported(cudaDataType a, cudaDataType b, cudaDataType c, cublasComputeType_t sums)
{
	return (a == CUDA_R_32F || a == CUDA_R_16F || a == CUDA_R_16BF) && a == b &&
	       (c == a || c == CUDA_R_32F) &&
	       (sums == CUBLAS_COMPUTE_32F || sums == CUBLAS_COMPUTE_32F_PEDANTIC);
}

static void spoil_workspace(const cublasContext &context)
{
	constexpr size_t spoiled_bytes = 4096;

	need_reachable(context.workspace, context.workspace_bytes, "cuBLAS's workspace");
	if (context.workspace_bytes)
		memset(context.workspace, 0, std::min(context.workspace_bytes, spoiled_bytes));
}

static bool is_cublas_hidden()
{
	locked lock;

	return runtime.no_cublas;
}

} // namespace emu

using namespace emu;

extern "C" void *__real_dlopen(const char *file, int mode);

/* The linker sends the plug-in's dlopen() here. Its own file exports the functions below. */
extern "C" void *__wrap_dlopen(const char *file, int mode)
{
	Dl_info self;

	if (!file || !strstr(file, "libcublas"))
		return __real_dlopen(file, mode);
	if (is_cublas_hidden())
		return __real_dlopen("/dev/null/libcublas.so", mode);
	dladdr((void *)__wrap_dlopen, &self);
	return __real_dlopen(self.dli_fname, mode);
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle)
{
	locked lock;

	if (admit(KVP_EMU_ANY))
		return CUBLAS_STATUS_NOT_INITIALIZED;
	runtime.counts.blocking_calls++;
	*handle = new cublasContext{ current_device(), nullptr, nullptr, 0 };
	return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle)
{
	locked lock;

	runtime.counts.blocking_calls++;
	drain_all();
	delete handle;
	return CUBLAS_STATUS_SUCCESS;
}

/* As documented, this forgets the workspace. */
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t streamId)
{
	*handle = { handle->device, streamId, nullptr, 0 };
	return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace,
				     size_t workspaceSizeInBytes)
{
	if ((uintptr_t)workspace % WORKSPACE_ALIGNMENT)
		return CUBLAS_STATUS_INVALID_VALUE;
	handle->workspace = workspace;
	handle->workspace_bytes = workspaceSizeInBytes;
	return CUBLAS_STATUS_SUCCESS;
}

/* Sums here are always f32 throughout, which is the mode that the plug-in asks for. */
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode)
{
	return mode & ~(CUBLAS_PEDANTIC_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) ?
		       CUBLAS_STATUS_NOT_SUPPORTED :
		       CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusName(cublasStatus_t status)
{
	switch (status) {
	case CUBLAS_STATUS_SUCCESS:
		return "CUBLAS_STATUS_SUCCESS";
	case CUBLAS_STATUS_NOT_INITIALIZED:
		return "CUBLAS_STATUS_NOT_INITIALIZED";
	case CUBLAS_STATUS_INVALID_VALUE:
		return "CUBLAS_STATUS_INVALID_VALUE";
	case CUBLAS_STATUS_NOT_SUPPORTED:
		return "CUBLAS_STATUS_NOT_SUPPORTED";
	default:
		return "CUBLAS_STATUS_EXECUTION_FAILED";
	}
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
					  cublasOperation_t transb, int m, int n, int k,
					  const void *alpha, const void *A, cudaDataType Atype,
					  int lda, long long strideA, const void *B,
					  cudaDataType Btype, int ldb, long long strideB,
					  const void *beta, void *C, cudaDataType Ctype, int ldc,
					  long long strideC, int batchCount,
					  cublasComputeType_t computeType, cublasGemmAlgo_t)
{
	matrices a = { A, Atype, m, k, lda, strideA, transa != CUBLAS_OP_N };
	matrices b = { B, Btype, k, n, ldb, strideB, transb != CUBLAS_OP_N };
	matrices c = { C, Ctype, m, n, ldc, strideC, false };
	float scale = *(const float *)alpha, kept = *(const float *)beta;
	locked lock;

	if (!a.is_valid() || !b.is_valid() || !c.is_valid() || batchCount < 0)
		return CUBLAS_STATUS_INVALID_VALUE;
	if (!is_supported(Atype, Btype, Ctype, computeType))
		return CUBLAS_STATUS_NOT_SUPPORTED;
	if (admit(KVP_EMU_LAUNCH) || handle->device != current_device() ||
	    device_of(handle->stream) != current_device())
		return CUBLAS_STATUS_EXECUTION_FAILED;
	enqueue(handle->stream, [=, context = *handle] {
		spoil_workspace(context);
		for (int batch = batchCount; batch--;)
			multiply(a, b, c, scale, kept, batch, (size_t)m / 8 + n + batchCount);
	});
	return CUBLAS_STATUS_SUCCESS;
}
