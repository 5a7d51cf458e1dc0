/* hint.h - take a hint from a caller. */
#ifndef KVP_PAGER_CACHE_HINT_H
#define KVP_PAGER_CACHE_HINT_H

#include <errno.h>

#include "base/error.h"
#include "blockstore/reuse/learner.h"
#include "pager/kvpager.h"

static inline int kvp_hint_import(uint32_t reuse, enum kvp_hint *out)
{
	if (reuse > KVP_REUSE_NEVER)
		return kvp_fail(-EINVAL, "there is no reuse hint number %u", reuse);
	*out = (enum kvp_hint)reuse;
	return 0;
}

#endif
