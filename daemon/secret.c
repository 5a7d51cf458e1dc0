/* secret.c - read and compare passwords. */
#include "daemon/secret.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "cli/text_file.h"

struct kvp_secret kvp_secret_of(const void *password, size_t len_bytes)
{
	struct kvp_secret secret = { .is_set = true };

	crypto_generichash(secret.digest, sizeof(secret.digest), password, len_bytes, NULL, 0);
	return secret;
}

bool kvp_secret_matches(const struct kvp_secret *a, const struct kvp_secret *b)
{
	return !sodium_memcmp(a->digest, b->digest, sizeof(a->digest)) && a->is_set && b->is_set;
}

static int take(const char *password, size_t len_bytes, struct kvp_secret *out)
{
	if (len_bytes > KVP_MAX_SECRET_BYTES)
		return kvp_fail(-EINVAL, "a password has at most %d bytes", KVP_MAX_SECRET_BYTES);
	*out = kvp_secret_of(password, len_bytes);
	return 0;
}

int kvp_secret_load(const char *password, const char *file, struct kvp_secret *out)
{
	char *text;
	int err;

	*out = (struct kvp_secret){ 0 };
	if (!file)
		return password ? take(password, strlen(password), out) : 0;
	err = kvp_password_file_read(file, &text);
	if (err)
		return err;
	err = take(text, strlen(text), out);
	sodium_memzero(text, strlen(text));
	free(text);
	return err;
}
