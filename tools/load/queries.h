/* queries.h - queries with a real model's norms and habits, for a haystack. */
#ifndef KVP_TOOLS_LOAD_QUERIES_H
#define KVP_TOOLS_LOAD_QUERIES_H

#include "tools/load/haystack.h"

/* Shares its attention among the sinks, the recent tokens and all those between. */
void kvp_query_ordinary(const struct kvp_haystack *haystack, struct kvp_place place,
			struct kvp_row *out);

/* Points where no other query does. A needle is made to answer it. */
void kvp_query_retrieving(const struct kvp_haystack *haystack, struct kvp_place place,
			  struct kvp_row *out);

#endif
