/* board.c - the memory that the load shares with its clients. */
#include "tools/crowd/board.h"

#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "base/random.h"
#include "base/util.h"
#include "cli/text.h"

#define MAX_COMPLAINTS 5

const char *const kvp_call_names[] = {
	[KVP_CALL_MATCH] = "match", [KVP_CALL_PUBLISH] = "publish",
	[KVP_CALL_PROBE] = "probe", [KVP_CALL_GET] = "get",
	[KVP_CALL_PUT] = "put",	    [KVP_CALL_DELETE] = "delete",
	[KVP_CALL_FLUSH] = "flush", [KVP_CALL_INVALIDATE] = "invalidate",
	[KVP_CALL_OPEN] = "open",   [KVP_CALL_CLOSE] = "close",
	[KVP_CALL_LOCAL] = "local",
};

static size_t board_bytes(const struct kvp_crowd_config *config)
{
	return sizeof(struct kvp_board) +
	       sizeof(struct kvp_seat) * config->nr_clients * config->nr_threads;
}

struct kvp_board *kvp_board_create(const struct kvp_crowd_config *config)
{
	struct kvp_board *board = mmap(NULL, board_bytes(config), PROT_READ | PROT_WRITE,
				       MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (board == MAP_FAILED) {
		kvp_error_set("no memory to share with the clients");
		return NULL;
	}
	board->config = config;
	board->nonce = kvp_mix64(kvp_now_ns()) ^ ((uint64_t)time(NULL) << 32 | getpid());
	board->verdicts.complain = kvp_board_complain;
	board->verdicts.context = board;
	return board;
}

void kvp_board_destroy(struct kvp_board *board)
{
	munmap(board, board_bytes(board->config));
}

struct kvp_seat *kvp_board_seats(struct kvp_board *board, uint32_t client)
{
	return &board->seats[client * board->config->nr_threads];
}

uint64_t kvp_board_verified(const struct kvp_board *board)
{
	return kvp_verdicts_made(&board->verdicts) + board->counts[KVP_COUNT_HIT_BLOCKS] +
	       board->counts[KVP_COUNT_MUTABLE_HITS];
}

uint64_t kvp_board_mismatches(const struct kvp_board *board)
{
	return kvp_verdicts_failed(&board->verdicts) + board->counts[KVP_COUNT_WRONG_BLOCKS];
}

void kvp_board_complain(void *context, const char *message)
{
	struct kvp_board *board = context;
	uint32_t earlier = board->nr_complaints++;

	if (earlier <= MAX_COMPLAINTS)
		kvp_complain("load", earlier < MAX_COMPLAINTS ?
					     message :
					     "further mismatches are only counted");
}

void kvp_seat_begin(struct kvp_seat *seat, enum kvp_call call)
{
	seat->call = call;
	seat->call_began_ns = kvp_now_ns();
}

void kvp_seat_end(struct kvp_seat *seat, struct kvp_board *board)
{
	uint64_t began_ns = seat->call_began_ns, now_ns = kvp_now_ns();

	if (seat->call < KVP_NR_TIMED_CALLS && seat->resumed_ns < began_ns)
		kvp_histogram_add(&board->latency_ns[seat->call], now_ns - began_ns);
	seat->call_began_ns = 0;
}

uint64_t kvp_seat_waited_ns(const struct kvp_seat *seat)
{
	/* The clock comes first, so that a watcher that is held up does not blame the call. */
	uint64_t now_ns = kvp_now_ns(), began_ns = seat->call_began_ns;

	return began_ns ? kvp_excess(now_ns, kvp_max(began_ns, seat->resumed_ns)) : 0;
}

void kvp_seat_fail(struct kvp_seat *seat)
{
	if (seat->failed)
		return;
	snprintf(seat->failure, sizeof(seat->failure), "%s", kvp_error_message());
	seat->failed = true;
}
