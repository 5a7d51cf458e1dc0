/* soundness.h - judge a new page by its errors, and choose a better format if need be. */
#ifndef KVP_PAGER_SOUNDNESS_H
#define KVP_PAGER_SOUNDNESS_H

#include "pager/recode.h"

/* Of a quantized page. @errors has one for each pick. */
bool kvp_page_is_sound(const struct kvp_recoder *recoder, const struct kvp_new_page *page,
		       const struct kvp_coding_error *errors);

/* Gives an unsound page the next format to try. */
void kvp_page_promote(const struct kvp_recoder *recoder, struct kvp_new_page *page);

#endif
