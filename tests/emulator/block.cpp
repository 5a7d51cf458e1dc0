/*
 * block.cpp - give each thread of a block a fiber, and decide whose turn it is.
 *
 * A thread runs until it must wait for others. A warp mostly keeps the turn until it
 * reaches a barrier, so that warps drift as far apart as a kernel lets them.
 */
#include "tests/emulator/block.h"

#include <string.h>
#include <sys/mman.h>

#include <array>
#include <numeric>

#include "base/random.h"
#include "tests/emulator/sanitizers.h"

namespace emu
{

enum order {
	RISING,
	FALLING,
	SHUFFLED,
	INTERLEAVED, /* shuffled, and warps take turns at each warp operation */
	NR_ORDERS,
};

using axes = std::array<uint32_t, 3>;

struct thread {
	fiber context;
	uint32_t number;
	axes index;
	uint32_t mask; /* of the operation that it waits in */
	combine_fn *combine;
	place at;
};

/* Barriers alternate between two tokens: a thread may reach the next before all leave the last. */
struct barrier_tokens {
	char tokens[2];
	uint8_t turn;

	void *next()
	{
		return &tokens[turn % 2];
	}
};

struct warp {
	uint32_t alive, ready,
		waiting; /* masks of lanes; a lane at a block barrier is only alive */
	barrier_tokens barriers[WARP_LANES]; /* by the first lane of the mask */
	operands lanes[WARP_LANES];
};

chip *on_chip;
static thread threads[MAX_THREADS];
static warp warps[MAX_THREADS / WARP_LANES];
static uint32_t nr_fibers;
static thread *running;
static uint64_t random_state;

static struct {
	bound_kernel kernel;
	axes grid, size, index;
	order turns;
	uint32_t nr_warps, ready_warps;
	uint32_t nr_alive, nr_at_barrier;
	place barrier_at;
	barrier_tokens barrier;
	char start, end;
} block;

static axes coordinates(uint64_t number, const axes &size)
{
	if (number < size[0])
		return { (uint32_t)number, 0, 0 };
	return { (uint32_t)(number % size[0]), (uint32_t)(number / size[0] % size[1]),
		 (uint32_t)(number / size[0] / size[1]) };
}

uint32_t thread_index(int axis)
{
	return running->index[axis];
}

uint32_t block_index(int axis)
{
	return block.index[axis];
}

uint32_t block_size(int axis)
{
	return block.size[axis];
}

uint32_t grid_size(int axis)
{
	return block.grid[axis];
}

uint32_t thread_number()
{
	return running->number;
}

uint32_t lane_index()
{
	return running->number % WARP_LANES;
}

static warp &my_warp()
{
	return warps[running->number / WARP_LANES];
}

operands &my_operands()
{
	return my_warp().lanes[lane_index()];
}

static uint32_t pick(uint32_t mask)
{
	uint32_t from;

	if (block.turns == RISING)
		return __builtin_ctz(mask);
	if (block.turns == FALLING)
		return 31 - __builtin_clz(mask);
	random_state = random_state * UINT64_C(6364136223846793005) + 1;
	from = random_state >> 59;
	return (from + __builtin_ctz(mask >> from | mask << (-from & 31))) % 32;
}

static thread &take_thread(uint32_t warp_number)
{
	warp &group = warps[warp_number];
	uint32_t lane = pick(group.ready);

	group.ready &= ~(1u << lane);
	if (!group.ready)
		block.ready_warps &= ~(1u << warp_number);
	return threads[warp_number * WARP_LANES + lane];
}

static void make_ready(warp &group, uint32_t lanes)
{
	group.ready |= lanes;
	if (lanes)
		block.ready_warps |= 1u << (&group - warps);
}

[[noreturn]] static void report_deadlock()
{
	uint32_t number = 0;

	while (!warps[number].waiting)
		number++;
	number = number * WARP_LANES + __builtin_ctz(warps[number].waiting);
	fault("%s:%d: thread %u waits for lanes that have diverged", threads[number].at.file,
	      threads[number].at.line, number);
}

static void pass_turn(bool to_any_warp)
{
	thread &self = *running;
	uint32_t warp_number = self.number / WARP_LANES;

	if (to_any_warp || !warps[warp_number].ready) {
		if (!block.ready_warps)
			report_deadlock();
		warp_number = pick(block.ready_warps);
	}
	running = &take_thread(warp_number);
	if (running != &self)
		fiber_switch(self.context, running->context);
}

static void need_same_place(place first, place second)
{
	if (first.line != second.line ||
	    (first.file != second.file && strcmp(first.file, second.file) != 0))
		fault("threads have diverged: some are at %s:%d, others at %s:%d", first.file,
		      first.line, second.file, second.line);
}

/* Completes the operation that @waiter is in, if all of its lanes are in it too. */
static bool try_combine(warp &group, const thread &waiter)
{
	const thread *first = &threads[(&group - warps) * WARP_LANES];
	uint32_t lanes = waiter.mask & group.alive;

	if (lanes & ~group.waiting)
		return false;
	for (uint32_t left = lanes; left; left &= left - 1) {
		const thread &other = first[__builtin_ctz(left)];

		if (other.mask != waiter.mask)
			return false;
		need_same_place(waiter.at, other.at);
		if (other.combine != waiter.combine)
			fault("%s:%d: lanes have diverged", other.at.file, other.at.line);
	}
	waiter.combine(group.lanes, lanes);
	group.waiting &= ~lanes;
	make_ready(group, lanes);
	return true;
}

void meet(uint32_t mask, combine_fn *combine, place at)
{
	thread &self = *running;
	warp &group = my_warp();

	if (!(mask >> lane_index() & 1))
		fault("%s:%d: lane %u is not in its own mask", at.file, at.line, lane_index());
	self.mask = mask;
	self.combine = combine;
	self.at = at;
	group.waiting |= 1u << lane_index();
	pass_turn(try_combine(group, self) && block.turns == INTERLEAVED);
}

void sync_warp(uint32_t mask, place at)
{
	auto advance = [](operands *, uint32_t) {};
	barrier_tokens &barrier = my_warp().barriers[__builtin_ctz(mask | 1u << 31)];
	uint8_t turn = barrier.turn;
	void *token = barrier.next();

	if (is_skipped(KVP_EMU_WARP_BARRIER, at))
		return;
	release(token);
	meet(mask, advance, at);
	if (barrier.turn == turn)
		barrier.turn++;
	acquire(token);
}

static void try_open_barrier()
{
	if (block.nr_at_barrier < block.nr_alive)
		return;
	block.nr_at_barrier = 0;
	block.barrier.turn++;
	for (uint32_t i = 0; i < block.nr_warps; i++)
		make_ready(warps[i], warps[i].alive);
}

void sync_block(place at)
{
	void *token = block.barrier.next();

	if (is_skipped(KVP_EMU_BLOCK_BARRIER, at))
		return;
	if (block.nr_at_barrier++)
		need_same_place(block.barrier_at, at);
	block.barrier_at = at;
	release(token);
	try_open_barrier();
	pass_turn(!block.nr_at_barrier);
	acquire(token);
}

/* As on the device, nobody waits for a thread that has exited. */
static void exit_thread()
{
	warp &group = my_warp();
	const thread *first = running - lane_index();

	release(&block.end);
	release(block.barrier.next());
	group.alive &= ~(1u << lane_index());
	if (!--block.nr_alive) {
		fiber_leave(running->context);
		return;
	}
	for (uint32_t left = group.waiting; left; left &= (left - 1) & group.waiting)
		try_combine(group, first[__builtin_ctz(left)]);
	try_open_barrier();
	pass_turn(false);
}

static void run_threads()
{
	for (;;) {
		acquire(&block.start);
		forget_copies();
		block.kernel.call(block.kernel.function, on_chip->arguments);
		exit_thread();
	}
}

/* Fibers are kept for later launches. Stacks end at different offsets, to share the cache. */
static void create_fibers(uint32_t nr_threads)
{
	constexpr size_t guard_bytes = 64 << 10;

	if (!on_chip)
		on_chip = (chip *)mmap(nullptr, sizeof(chip), PROT_READ | PROT_WRITE,
				       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (on_chip == MAP_FAILED)
		fault("no memory for the threads' stacks");
	for (; nr_fibers < nr_threads; nr_fibers++) {
		char *stack = on_chip->stacks[nr_fibers];

		mprotect(stack, guard_bytes, PROT_NONE);
		threads[nr_fibers].number = nr_fibers;
		fiber_create(threads[nr_fibers].context, stack + guard_bytes,
			     STACK_BYTES - guard_bytes - nr_fibers % 32 * 1152, run_threads);
	}
}

static void run_block(uint32_t nr_threads)
{
	block.turns = (order)kvp_random_below(&random_state, NR_ORDERS);
	block.nr_alive = nr_threads;
	block.nr_warps = (nr_threads + WARP_LANES - 1) / WARP_LANES;
	for (uint32_t i = 0; i < block.nr_warps; i++) {
		uint32_t nr_left = nr_threads - i * WARP_LANES;

		warps[i].alive = nr_left < WARP_LANES ? (1u << nr_left) - 1 : ALL_LANES;
		make_ready(warps[i], warps[i].alive);
	}
	release(&block.start);
	running = &take_thread(pick(block.ready_warps));
	fiber_enter(running->context);
	acquire(&block.end);
}

void run_grid(const bound_kernel &kernel, dim3 grid, dim3 size, size_t shared_bytes)
{
	uint64_t nr_blocks = (uint64_t)grid.x * grid.y * grid.z;
	uint64_t number = kvp_random(&random_state) % nr_blocks;
	uint64_t stride = kvp_random(&random_state) % nr_blocks;
	uint32_t nr_threads = size.x * size.y * size.z;

	create_fibers(nr_threads);
	memcpy(on_chip->arguments, kernel.arguments, kernel.len_bytes);
	block.kernel = kernel;
	block.grid = { grid.x, grid.y, grid.z };
	block.size = { size.x, size.y, size.z };
	for (uint32_t i = 0; i < nr_threads; i++)
		threads[i].index = coordinates(i, block.size);
	while (std::gcd(stride, nr_blocks) != 1)
		stride++;
	for (uint64_t i = 0; i < nr_blocks; i++, number = (number + stride) % nr_blocks) {
		block.index = coordinates(number, block.grid);
		spoil_shared(shared_bytes, i == 0);
		run_block(nr_threads);
		check_shared_margins();
	}
}

void seed_order(uint64_t seed)
{
	random_state = kvp_mix64(seed);
}

} // namespace emu
