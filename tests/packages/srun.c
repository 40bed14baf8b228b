/* As much of srun as starts a plugin, for an architecture that has no Slurm here.
 *
 *   srun OPTION PLUGIN    prints the glibc, the release that the plugin claims, its option, and OPTION
 */
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <slurm/spank.h>
#include <stdio.h>

static const char *registered = "";

long slurm_api_version(void) { return 42 << 16; }
spank_context_t spank_context(void) { return S_CTX_LOCAL; }

spank_err_t spank_option_register(spank_t spank, struct spank_option *opt)
{
	(void)spank;
	registered = opt->name;
	return ESPANK_SUCCESS;
}

/* The plugin looks these up, and has no use for them this early. */
#define ABSENT(name) __asm__(".globl " #name "\n.set " #name ", slurm_api_version")
ABSENT(spank_get_item);
ABSENT(spank_getenv);
ABSENT(spank_setenv);
ABSENT(spank_unsetenv);
ABSENT(slurm_error);
ABSENT(slurm_info);
ABSENT(slurm_debug);
ABSENT(slurm_spank_log);

int main(int argc, char **argv)
{
	void *plugin = argc == 3 ? dlopen(argv[2], RTLD_NOW) : NULL;
	if (!plugin)
		return 1;
	const unsigned *version = dlsym(plugin, "plugin_version");
	spank_f *init = (spank_f *)dlsym(plugin, "slurm_spank_init");
	if (!version || !init || init(NULL, 0, NULL) != 0)
		return 1;
	printf("glibc %s, Slurm %u.%02u, --%s, %s\n", gnu_get_libc_version(), *version >> 16, *version >> 8 & 0xff,
	       registered, argv[1]);
	return 0;
}
