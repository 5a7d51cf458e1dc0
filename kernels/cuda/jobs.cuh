/* jobs.cuh - give a kernel a list of any length, in as few launches as it takes. */
#ifndef KVP_KERNELS_CUDA_JOBS_CUH
#define KVP_KERNELS_CUDA_JOBS_CUH

#include "base/util.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

/* Leaves room for a kernel's other parameters in 4 KiB. */
#define KVP_PASSED_BYTES 3968
/* On the caller's stack. */
#define KVP_LISTED_BYTES (KVP_CUDA_UPLOAD_BYTES / 2)

/* A __grid_constant__ parameter. A short list is in it, which saves a copy. */
template <typename Job> struct kvp_jobs {
	const Job *uploaded;
	uint32_t count;
	Job passed[KVP_PASSED_BYTES / sizeof(Job)];

	__device__ const Job &operator[](uint32_t index) const
	{
		return uploaded ? uploaded[index] : passed[index];
	}
};

/* The jobs of the next launch. */
template <typename Job> struct kvp_job_list {
	static constexpr uint32_t capacity = KVP_LISTED_BYTES / sizeof(Job);

	uint32_t count = 0;
	Job jobs[capacity];
};

template <typename Job>
static cudaError_t kvp_jobs_pass(struct kvp_cuda_queue *queue, const Job *jobs, uint32_t count,
				 kvp_jobs<Job> *out)
{
	const void *uploaded = nullptr;
	cudaError_t err = cudaSuccess;

	*out = {};
	if (count <= ARRAY_SIZE(out->passed))
		memcpy(out->passed, jobs, count * sizeof(Job));
	else
		err = queue->upload(queue, jobs, count * sizeof(Job), &uploaded);
	out->uploaded = (const Job *)uploaded;
	out->count = count;
	return err;
}

#endif
