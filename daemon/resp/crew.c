/* crew.c - threads for work that may wait. */
#include "daemon/resp/crew.h"

#include <time.h>

#define IDLE_SECONDS 5

void kvp_resp_crew_init(struct kvp_resp_crew *crew, void (*run)(struct kvp_list *piece))
{
	*crew = (struct kvp_resp_crew){ .run = run };
	pthread_mutex_init(&crew->lock, NULL);
	pthread_cond_init(&crew->has_work, NULL);
	pthread_cond_init(&crew->has_ended, NULL);
	kvp_list_init(&crew->pieces);
}

static bool await_piece(struct kvp_resp_crew *crew)
{
	uint64_t limit_ns = kvp_now_ns() + IDLE_SECONDS * UINT64_C(1000000000);

	crew->nr_idle++;
	while (!crew->nr_pieces && !crew->is_stopping &&
	       kvp_wait_until(&crew->has_work, &crew->lock, limit_ns))
		;
	crew->nr_idle--;
	return crew->nr_pieces;
}

static void *work(void *arg)
{
	struct kvp_resp_crew *crew = arg;

	pthread_mutex_lock(&crew->lock);
	while (await_piece(crew)) {
		struct kvp_list *piece = crew->pieces.next;

		kvp_list_remove(piece);
		crew->nr_pieces--;
		pthread_mutex_unlock(&crew->lock);
		crew->run(piece);
		pthread_mutex_lock(&crew->lock);
	}
	crew->nr_threads--;
	pthread_cond_signal(&crew->has_ended);
	pthread_mutex_unlock(&crew->lock);
	return NULL;
}

int kvp_resp_crew_give(struct kvp_resp_crew *crew, struct kvp_list *piece)
{
	pthread_t thread;
	int err = 0;

	pthread_mutex_lock(&crew->lock);
	if (crew->nr_pieces >= crew->nr_idle &&
	    !(err = kvp_thread_start(&thread, "kvp-resp-wait", work, crew))) {
		pthread_detach(thread);
		crew->nr_threads++;
	}
	if (crew->nr_threads) {
		err = 0;
		kvp_list_add_tail(&crew->pieces, piece);
		crew->nr_pieces++;
		pthread_cond_signal(&crew->has_work);
	}
	pthread_mutex_unlock(&crew->lock);
	return err;
}

void kvp_resp_crew_destroy(struct kvp_resp_crew *crew)
{
	pthread_mutex_lock(&crew->lock);
	crew->is_stopping = true;
	pthread_cond_broadcast(&crew->has_work);
	while (crew->nr_threads)
		pthread_cond_wait(&crew->has_ended, &crew->lock);
	pthread_mutex_unlock(&crew->lock);
	pthread_cond_destroy(&crew->has_work);
	pthread_cond_destroy(&crew->has_ended);
	pthread_mutex_destroy(&crew->lock);
}
