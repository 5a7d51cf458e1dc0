/* list.h - intrusive circular lists. A node that is on no list points to itself. */
#ifndef KVP_BASE_LIST_H
#define KVP_BASE_LIST_H

#include <stdbool.h>

#include "base/util.h"

struct kvp_list {
	struct kvp_list *next, *prev;
};

static inline void kvp_list_init(struct kvp_list *list)
{
	list->next = list;
	list->prev = list;
}

static inline bool kvp_list_empty(const struct kvp_list *list)
{
	return list->next == list;
}

static inline void kvp_list_remove(struct kvp_list *node)
{
	node->prev->next = node->next;
	node->next->prev = node->prev;
	kvp_list_init(node);
}

/* Links @node, which is on no list, in at the front. */
static inline void kvp_list_add(struct kvp_list *list, struct kvp_list *node)
{
	node->prev = list;
	node->next = list->next;
	list->next->prev = node;
	list->next = node;
}

static inline void kvp_list_add_tail(struct kvp_list *list, struct kvp_list *node)
{
	kvp_list_add(list->prev, node);
}

/* Moves all of @from to the end of @list. */
static inline void kvp_list_splice(struct kvp_list *list, struct kvp_list *from)
{
	if (kvp_list_empty(from))
		return;
	from->next->prev = list->prev;
	list->prev->next = from->next;
	from->prev->next = list;
	list->prev = from->prev;
	kvp_list_init(from);
}

#define kvp_list_first(list, type, member) container_of((list)->next, type, member)

#define kvp_list_for_each(at, list) \
	for (struct kvp_list * (at) = (list)->next; (at) != (list); (at) = (at)->next)

/* The body may remove @at. */
#define kvp_list_for_each_safe(at, list) \
	for (struct kvp_list * (at) = (list)->next, *at##_next = (at)->next; (at) != (list); \
	     (at) = at##_next, at##_next = (at)->next)

/* Declares @item, a pointer to each @type in turn. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define kvp_list_for_each_item(item, head, type, member) \
	for (type *item = container_of((head)->next, type, member); &item->member != (head); \
	     item = container_of(item->member.next, type, member))
// NOLINTEND(bugprone-macro-parentheses)

#endif
