/* find_device.cpp - open the plug-in's first device, and print its name or why there is none. */
#include <errno.h>
#include <stdio.h>

extern "C" {
#include "base/error.h"
#include "pager/plugin.h"
}

constexpr int NO_DEVICE_STATUS = 77;

static int report(int err)
{
	printf("%s\n", kvp_error_message());
	return err == -ENODEV ? NO_DEVICE_STATUS : 1;
}

int main()
{
	const kvp_plugin *plugin;
	kvp_backend *backend;
	kvp_guest *guest;
	uint32_t device;
	int err;

	/* A plug-in that does not load is broken, with or without a device. */
	if (kvp_plugin_find("cuda", &plugin, &device))
		return report(-EINVAL);
	err = plugin->open(device, kvp_error_set, &backend);
	if (err)
		return report(err);
	backend->ops->destroy(backend);
	err = plugin->guest->open(device, kvp_error_set, &guest);
	if (err)
		return report(err);
	printf("%s\n", plugin->guest->device_name(guest));
	plugin->guest->close(guest);
	return 0;
}
