/* crew.h - threads for work that may wait. Each piece has one at once, and idle ones end. */
#ifndef KVP_DAEMON_RESP_CREW_H
#define KVP_DAEMON_RESP_CREW_H

#include "base/list.h"

struct kvp_resp_crew {
	void (*run)(struct kvp_list *piece);
	pthread_mutex_t lock;
	pthread_cond_t has_work, has_ended;
	struct kvp_list pieces;
	uint32_t nr_pieces;
	uint32_t nr_threads;
	uint32_t nr_idle;
	bool is_stopping;
};

void kvp_resp_crew_init(struct kvp_resp_crew *crew, void (*run)(struct kvp_list *piece));

/* Fails only if it has no thread and can start none. */
int kvp_resp_crew_give(struct kvp_resp_crew *crew, struct kvp_list *piece);

/* Waits for all pieces. */
void kvp_resp_crew_destroy(struct kvp_resp_crew *crew);

#endif
