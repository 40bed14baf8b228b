/* Prints its rank and what PMIx says of where it is, or of where the rank in its argument is:
 * the cpuset, the locality string, the package rank, the GPUs, and the device distances' type.
 * A key that is not there is printed as "-". */
#include <pmix.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static void print(const pmix_proc_t *proc, const char *key)
{
	pmix_info_t optional = { 0 };
	pmix_value_t *value = NULL;
	bool yes = true;
	PMIx_Info_load(&optional, PMIX_OPTIONAL, &yes, PMIX_BOOL);
	if (PMIx_Get(proc, key, &optional, 1, &value) != PMIX_SUCCESS) {
		printf(" -");
	} else if (value->type == PMIX_STRING) {
		printf(" %s", value->data.string);
	} else if (value->type == PMIX_UINT16) {
		printf(" %u", value->data.uint16);
	} else {
		printf(" type-%u", value->type);
	}
}

int main(int argc, char **argv)
{
	pmix_proc_t proc;
	if (PMIx_Init(&proc, NULL, 0) != PMIX_SUCCESS)
		return 1;
	printf("%u", proc.rank);
	if (argc > 1)
		proc.rank = (pmix_rank_t)strtoul(argv[1], NULL, 10);
	const char *keys[] = { PMIX_CPUSET, PMIX_LOCALITY_STRING, PMIX_PACKAGE_RANK, "topobind.gpus",
			       PMIX_DEVICE_DISTANCES };
	for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
		print(&proc, keys[i]);
	printf("\n");
	return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
}
