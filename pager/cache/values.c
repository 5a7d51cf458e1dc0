/* values.c - the hooks of the block interface. */
#include "pager/cache/values.h"

bool kvp_values_trim(struct kvp_pager *pager)
{
	(void)pager;
	return false;
}

void kvp_values_drain(struct kvp_pager *pager)
{
	(void)pager;
}

void kvp_values_stop(struct kvp_pager *pager)
{
	(void)pager;
}

void kvp_values_destroy(struct kvp_pager *pager)
{
	(void)pager;
}
