/* copy.c - copies, transfers, and the fences that order them. */
#include "tests/backend/cases.h"
#include "tests/backend/tokens.h"

#define MAX_COPIES 3000
#define SPAN_BYTES (1 * MIB)
#define NR_PATTERNS 4

/* Copies from one buffer to another, with untouched bytes between them. */
struct plan {
	struct buffer from;
	struct buffer to;
	uint8_t *expected;
	struct kvp_copy copies[MAX_COPIES];
	uint32_t nr_copies;
};

static struct buffer random_buffer(enum place place, size_t len_bytes, uint64_t *state)
{
	uint64_t *words = test_alloc(len_bytes / sizeof(*words) - 1, sizeof(*words));

	for (size_t i = 0; i < len_bytes / sizeof(*words); i++)
		words[i] = kvp_random(state);
	return buffer_of(place, words, len_bytes);
}

/* Tiny pieces at any address; frames; frames that are neighbours; long pieces at any address. */
static size_t piece_bytes(int pattern, uint64_t *state)
{
	if (pattern == 0)
		return 1 + kvp_random_below(state, 70);
	if (pattern == NR_PATTERNS - 1)
		return 1 + kvp_random_below(state, 200 * KIB);
	return PICK(state, 128, 2176, 4096, 16384, 65536);
}

static struct plan *plan_make(enum place from, enum place to, int pattern, uint32_t max_copies,
			      uint64_t *state)
{
	struct plan *plan = test_alloc(0, sizeof(*plan));
	size_t align = pattern == 1 || pattern == 2 ? 128 : 1, to_at = 0, from_at = 0;

	plan->from = random_buffer(from, SPAN_BYTES, state);
	plan->to = random_buffer(to, SPAN_BYTES, state);
	plan->expected = memcpy(test_alloc(SPAN_BYTES, 1), plan->to.host, SPAN_BYTES);
	while (plan->nr_copies < max_copies) {
		size_t len_bytes = piece_bytes(pattern, state);

		if (pattern != 2 || !kvp_random_below(state, 4)) {
			to_at += align * kvp_random_below(state, 20);
			from_at += align * kvp_random_below(state, 20);
		}
		if (kvp_max(to_at, from_at) + len_bytes > SPAN_BYTES)
			break;
		plan->copies[plan->nr_copies++] =
			(struct kvp_copy){ (char *)plan->to.at + to_at,
					   (char *)plan->from.at + from_at, len_bytes };
		memcpy(plan->expected + to_at, (char *)plan->from.host + from_at, len_bytes);
		to_at += len_bytes;
		from_at += len_bytes;
	}
	return plan;
}

static void check_and_free(struct plan *plan)
{
	const uint8_t *got = plan->to.host;
	size_t at = 0;

	buffer_fetch(&plan->to);
	if (memcmp(got, plan->expected, SPAN_BYTES) != 0) {
		while (got[at] == plan->expected[at])
			at++;
		require_msg(false, "byte %zu is wrong after %u copies", at, plan->nr_copies);
	}
	buffer_free(&plan->from);
	buffer_free(&plan->to);
	free(plan->expected);
	free(plan);
}

START_TEST(test_copies_and_zeros_change_their_own_bytes_only)
{
	static const enum place routes[][2] = { { IN_FRAMES, IN_FRAMES },
						{ IN_DMA, IN_FRAMES },
						{ IN_FRAMES, IN_DMA } };
	uint64_t state = test_seed(_i);
	const enum place *route = routes[_i / NR_PATTERNS];
	struct plan *plan = plan_make(route[0], route[1], _i % NR_PATTERNS,
				      _i ? MAX_COPIES / 10 : MAX_COPIES, &state);
	struct kvp_order order = { .queue = _i % 3 ? KVP_QUEUE_COMPUTE : KVP_QUEUE_TRANSFER };

	for (struct kvp_copy *copy = plan->copies + 1; copy < plan->copies + plan->nr_copies;
	     copy += 5) {
		copy->from = NULL;
		memset(plan->expected + ((char *)copy->to - (char *)plan->to.at), 0,
		       copy->len_bytes);
	}
	require_ok(target.ops->copy(target.backend, &order, plan->copies, plan->nr_copies));
	memset(plan->copies, POISON, sizeof(plan->copies));
	target_wait(&order);
	check_and_free(plan);
}
END_TEST

static void copy_after(struct kvp_order *order, void *to, const void *from, size_t len_bytes)
{
	require_ok(target.ops->copy(target.backend, order,
				    &(struct kvp_copy){ to, from, len_bytes }, 1));
}

/* Each link of the chain is on another queue, and reads what the one before wrote. */
START_TEST(test_a_fence_orders_work_between_queues)
{
	enum {
		NR_LINKS = 12,
		LINK_BYTES = 4096
	};
	uint64_t state = test_seed(_i);
	struct buffer chain = random_buffer(IN_FRAMES, (NR_LINKS + 1) * LINK_BYTES, &state);
	struct kvp_order order = target_order(target.guest);
	char *at = chain.at, *host = chain.host;

	for (int i = 0; i < NR_LINKS; i++, at += LINK_BYTES) {
		order.queue = (order.queue + 1 + kvp_random_below(&state, 2)) % KVP_NR_QUEUES;
		copy_after(&order, at + LINK_BYTES, at, LINK_BYTES);
	}
	target_wait(&order);
	buffer_fetch(&chain);
	require(!memcmp(host, host + NR_LINKS * LINK_BYTES, LINK_BYTES));
	buffer_free(&chain);
}
END_TEST

START_TEST(test_a_fence_stands_for_all_earlier_work_on_any_queue)
{
	uint64_t state = test_seed(_i), fence = 0;
	struct plan *plans[KVP_NR_QUEUES];

	for (int i = 0; i < KVP_NR_QUEUES; i++)
		plans[i] = plan_make(IN_FRAMES, IN_DMA, 1, 3, &state);
	require(target.ops->is_reached(target.backend, 0));
	for (int i = 0; i < KVP_NR_QUEUES; i++) {
		struct kvp_order order = target_order(target.guest);

		order.queue = (i + _i) % KVP_NR_QUEUES;
		require_ok(target.ops->copy(target.backend, &order, plans[i]->copies, 3));
		require(order.fence >= fence && order.fence > 0);
		fence = order.fence;
	}
	require_ok(target.ops->wait(target.backend, _i ? fence : KVP_FENCE_ALL));
	require(target.ops->is_reached(target.backend, fence));
	for (int i = 0; i < KVP_NR_QUEUES; i++)
		check_and_free(plans[i]);
}
END_TEST

/* All are open at once, and their source is written by work that nobody else waits for. */
START_TEST(test_transfers_follow_their_fence_and_change_their_own_bytes_only)
{
	enum kvp_direction direction = _i / NR_PATTERNS;
	enum place from = direction == KVP_TO_HOST ? IN_FRAMES : IN_DMA;
	uint64_t state = test_seed(_i);
	struct plan *plan = plan_make(from, from == IN_DMA ? IN_FRAMES : IN_DMA, _i % NR_PATTERNS,
				      KVP_MAX_TRANSFER_COPIES + 1, &state);
	struct buffer source = buffer_of(IN_FRAMES, plan->from.host, SPAN_BYTES);
	struct kvp_order order = target_order(false);

	memset(plan->from.host, POISON, SPAN_BYTES);
	buffer_send(&plan->from);
	copy_after(&order, plan->from.at, source.at, SPAN_BYTES);
	for (uint32_t i = 0; i < KVP_MAX_TRANSFERS; i++)
		require_ok(target.ops->start_transfer(
			target.backend, direction, order.fence, plan->copies + i,
			i + 1 < KVP_MAX_TRANSFERS ? 1 : plan->nr_copies - i));
	memset(plan->copies, POISON, sizeof(plan->copies));
	for (int i = 0; i < KVP_MAX_TRANSFERS; i++)
		require_ok(target.ops->wait_transfer(target.backend, direction));
	buffer_release(&source);
	check_and_free(plan);
}
END_TEST

START_TEST(test_memory_outlives_the_work_that_uses_it)
{
	uint64_t state = test_seed(0);
	struct plan *plan = plan_make(IN_FRAMES, IN_DMA, 1, 1, &state);
	const struct kvp_copy *copy = plan->copies;
	struct kvp_order order = target_order(false);
	void *scratch;

	require_ok(target.ops->scratch_alloc(target.backend, &order, copy->len_bytes, &scratch));
	require((uintptr_t)scratch % 256 == 0 && (uintptr_t)plan->from.at % 256 == 0);
	require((uintptr_t)plan->to.at % 4096 == 0);
	copy_after(&order, scratch, copy->from, copy->len_bytes);
	target.ops->free(target.backend, plan->from.at, SPAN_BYTES, order.fence);
	plan->from.place = IN_HOST;
	copy_after(&order, copy->to, scratch, copy->len_bytes);
	target.ops->scratch_free(target.backend, &order, scratch);
	target_wait(&order);
	check_and_free(plan);
}
END_TEST

void add_copy_tests(struct group *group)
{
	add_loop_test(group, test_copies_and_zeros_change_their_own_bytes_only, 3 * NR_PATTERNS);
	add_loop_test(group, test_a_fence_orders_work_between_queues, 2);
}

void add_device_tests(struct group *group)
{
	add_loop_test(group, test_a_fence_stands_for_all_earlier_work_on_any_queue, KVP_NR_QUEUES);
	add_loop_test(group, test_transfers_follow_their_fence_and_change_their_own_bytes_only,
		      KVP_NR_DIRECTIONS * NR_PATTERNS);
	add_test(group, test_memory_outlives_the_work_that_uses_it);
}
