/* client.c - a client that has no connections yet, so that its users link. */
#include "pager/client/client.h"

#include <stdlib.h>

#include "pager/cache/cache.h"
#pragma GCC diagnostic ignored "-Wunused-parameter"

int kvp_client_open(struct kvp_pager *pager, const struct kvp_config *config) { if (config->daemon) pager->client = malloc(1); return 0; }
void kvp_client_close(struct kvp_client *client) { free(client); }
void kvp_client_add_stats(struct kvp_client *client, struct kvp_stats *stats) {}
int kvp_client_flush(struct kvp_client *client) { return 0; }
int kvp_client_invalidate(struct kvp_client *client, struct kvp_namespace *space) { return 0; }
uint64_t kvp_client_invalidations(const struct kvp_namespace *space) { return space->standing.nr_noticed; }
int kvp_client_control(const char *socket, const char *password, uint64_t deadline_ns, const char *request, char **reply) { return kvp_fail(-ENOTCONN, "not yet"); }
