/* host.h - what this process may use, containers' limits included. */
#ifndef KVP_PAGER_HOST_H
#define KVP_PAGER_HOST_H

#include <stdint.h>

uint64_t kvp_host_cpus(void);
uint64_t kvp_host_memory_bytes(void);

#endif
