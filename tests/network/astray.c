/* Preloaded, it gives the adapter other pages than those that a program registers, as a faulty IOMMU
 * would. So writes go astray and reads bring zeros, and no call fails. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE = 4096 };

static __typeof__(ibv_reg_mr_iova2) *registers;

static struct ibv_mr *astray(struct ibv_pd *domain, void *start, size_t bytes, uint64_t address, unsigned access)
{
	size_t room = ((bytes / PAGE) + 2) * PAGE;
	char *other = memset(aligned_alloc(PAGE, room), 0, room);
	return registers(domain, other + ((uintptr_t)start % PAGE), bytes, address, access);
}

void *dlsym(void *restrict handle, const char *restrict name)
{
	void *found = ((__typeof__(dlsym) *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"))(handle, name);
	if (strcmp(name, "ibv_reg_mr_iova2") != 0)
		return found;
	registers = (__typeof__(registers))found;
	return (void *)astray;
}
