#include "tests/store/cases.h"
void store_add_cuts(TCase *tcase)
{
	(void)tcase;
}
