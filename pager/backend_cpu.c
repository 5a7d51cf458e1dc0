/* backend_cpu.c - the host backend: frames in anonymous memory, and work that runs at once. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/pages.h"
#include "base/util.h"
#include "kernels/kernel.h"
#include "pager/backend.h"

struct cpu_backend {
	struct kvp_backend backend;
	const struct kvp_kernel *kernel;
};

static const struct kvp_kernel *kernel_of(struct kvp_backend *backend)
{
	return container_of(backend, struct cpu_backend, backend)->kernel;
}

static int cpu_alloc(struct kvp_backend *backend, size_t len_bytes, void **out)
{
	void *base = kvp_pages_map(len_bytes);

	(void)backend;
	if (!base)
		return kvp_fail(-ENOMEM, "the system refused %s for frames: %s",
				kvp_size_format(len_bytes).text, kvp_strerror(-errno));
	*out = base;
	return 0;
}

static void cpu_free(struct kvp_backend *backend, void *base, size_t len_bytes, uint64_t fence)
{
	(void)backend, (void)fence;
	munmap(base, len_bytes);
}

static int cpu_copy(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_copy *copies, uint32_t nr_copies)
{
	(void)backend, (void)order;
	for (const struct kvp_copy *copy = copies; copy < copies + nr_copies; copy++) {
		if (copy->from)
			memcpy(copy->to, copy->from, copy->len_bytes);
		else
			memset(copy->to, 0, copy->len_bytes);
	}
	return 0;
}

static int cpu_store(struct kvp_backend *backend, struct kvp_order *order,
		     const struct kvp_layout *layout, const struct kvp_page_io *ios,
		     uint32_t nr_ios)
{
	(void)backend, (void)order;
	for (uint32_t i = 0; i < nr_ios; i++)
		kvp_page_store(layout, &ios[i]);
	return 0;
}

static int cpu_load(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_layout *layout, const struct kvp_page_io *ios, uint32_t nr_ios)
{
	(void)backend, (void)order;
	for (uint32_t i = 0; i < nr_ios; i++)
		kvp_page_load(layout, &ios[i]);
	return 0;
}

static int cpu_move(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_layout *layout, const struct kvp_move *moves,
		    uint32_t nr_moves)
{
	(void)order;
	for (uint32_t i = 0; i < nr_moves; i++)
		kvp_page_move(kernel_of(backend), layout, &moves[i]);
	return 0;
}

static int cpu_accumulate(struct kvp_backend *backend, struct kvp_order *order,
			  const struct kvp_attn *attn, const struct kvp_executor *executor,
			  const struct kvp_attn_piece *pieces, const struct kvp_refresh *refreshes,
			  uint32_t nr_pieces)
{
	(void)order, (void)refreshes;
	kvp_attn_accumulate(attn, kernel_of(backend), executor, pieces, nr_pieces);
	return 0;
}

static int cpu_finish(struct kvp_backend *backend, struct kvp_order *order,
		      const struct kvp_attn *attn, const struct kvp_executor *executor,
		      const struct kvp_attn_unit *units, uint32_t nr_units)
{
	(void)backend, (void)order;
	kvp_attn_finish(attn, executor, units, nr_units);
	return 0;
}

static int cpu_multiply(struct kvp_backend *backend, struct kvp_order *order,
			const struct kvp_executor *executor, const struct kvp_product *product)
{
	(void)order;
	kvp_rows_multiply(kernel_of(backend), executor, product);
	return 0;
}

static int cpu_turn(struct kvp_backend *backend, struct kvp_order *order,
		    const struct kvp_executor *executor, const struct kvp_turning *turning)
{
	(void)order;
	kvp_rows_turn(kernel_of(backend), executor, turning);
	return 0;
}

static int cpu_merge(struct kvp_backend *backend, struct kvp_order *order,
		     const struct kvp_merger *merger)
{
	(void)backend, (void)order;
	kvp_rows_merge(merger);
	return 0;
}

static int cpu_wait(struct kvp_backend *backend, uint64_t fence)
{
	(void)backend, (void)fence;
	return 0;
}

static void cpu_destroy(struct kvp_backend *backend)
{
	free(container_of(backend, struct cpu_backend, backend));
}

static const struct kvp_backend_ops cpu_ops = {
	.alloc = cpu_alloc,
	.free = cpu_free,
	.copy = cpu_copy,
	.store = cpu_store,
	.load = cpu_load,
	.move = cpu_move,
	.lanes = kvp_attn_lanes,
	.state_bytes = kvp_attn_state_bytes,
	.accumulate = cpu_accumulate,
	.finish = cpu_finish,
	.multiply = cpu_multiply,
	.turn = cpu_turn,
	.merge = cpu_merge,
	.wait = cpu_wait,
	.destroy = cpu_destroy,
};

int kvp_backend_open_cpu(const char *kernel_name, struct kvp_backend **out)
{
	const struct kvp_kernel *kernel;
	struct cpu_backend *cpu;
	int err = kvp_kernel_find(kernel_name, &kernel);

	if (err)
		return err;
	cpu = malloc(sizeof(*cpu));
	if (!cpu)
		return kvp_fail(-ENOMEM, "out of memory for the backend");
	cpu->backend = (struct kvp_backend){ &cpu_ops, kernel->name, .host_memory = true };
	cpu->kernel = kernel;
	*out = &cpu->backend;
	return 0;
}
