/* guest.h - a stream and memory as an engine has them, for programs that play one. */
#ifndef KVP_PAGER_CUDA_GUEST_H
#define KVP_PAGER_CUDA_GUEST_H

#include "pager/plugin.h"

extern const struct kvp_guest_ops kvp_cuda_guest_ops;

#endif
