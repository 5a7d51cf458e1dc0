/* scale.h - each operation's speed at ten times the size, beside its own at one. */
#ifndef KVP_TOOLS_BENCH_SCALE_H
#define KVP_TOOLS_BENCH_SCALE_H

#include "tools/bench/bench.h"

int kvp_bench_scale(struct kvp_bench *bench);

#endif
