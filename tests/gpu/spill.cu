/* spill.cu - a kernel that runs out of registers, to show that scripts/check-spills can fail. */

#define NR_VALUES 64

/* Two blocks of this size leave a thread 32 registers. */
__global__ void __launch_bounds__(1024, 2) kvp_spill(volatile float *data)
{
	float values[NR_VALUES];

#pragma unroll
	for (int i = 0; i < NR_VALUES; i++)
		values[i] = data[i];
#pragma unroll
	for (int i = 0; i < NR_VALUES; i++)
		data[i] = values[NR_VALUES - 1 - i];
}
