/* Preloaded into every process of the test cluster. It does four things:
 *
 * - It keeps each listening socket on loopback. Slurm binds to all addresses, or to that of the
 *   host name, whatever its configuration says.
 * - It gives the nodes' names, n1, n2 and so on, the loopback address, as /etc/hosts would.
 * - It stands in for the kernel's affinity calls on $CLUSTER_CPUS CPUs (64), so that Slurm's own placement
 *   code yields the masks of a large node on a small machine. Each mask is a file in $CLUSTER_MASKS.
 * - With $ANY_NUMA it lets a process ask for the memory of such a node, and does nothing about it.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DEFAULT_CPUS = 64, FIELDS_BEFORE_START_TIME = 20 };

static char masks[PATH_MAX / 2];
static size_t mask_bytes;
static int has_any_numa;

/* Read at load, because slurmstepd clears its environment. */
__attribute__((constructor)) static void find_masks(void)
{
	const char *directory = getenv("CLUSTER_MASKS");
	(void)snprintf(masks, sizeof masks, "%s", directory ? directory : "/nonexistent");
	const char *cpus = getenv("CLUSTER_CPUS");
	mask_bytes = (cpus ? strtoul(cpus, NULL, 10) : DEFAULT_CPUS) / CHAR_BIT;
	has_any_numa = getenv("ANY_NUMA") != NULL;
}

long syscall(long sysno, ...)
{
	static __typeof__(syscall) *next_syscall;
	long words[6];
	va_list list;
	va_start(list, sysno);
	for (size_t i = 0; i < sizeof words / sizeof *words; i++)
		words[i] = va_arg(list, long);
	va_end(list);
	if (!next_syscall)
		next_syscall = (__typeof__(syscall) *)dlsym(RTLD_NEXT, "syscall");
	if (sysno == SYS_set_mempolicy && has_any_numa)
		return 0;
	return next_syscall(sysno, words[0], words[1], words[2], words[3], words[4], words[5]);
}

int gethostname(char *name, size_t len)
{
	(void)snprintf(name, len, "localhost");
	return 0;
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *req, struct addrinfo **pai)
{
	__typeof__(getaddrinfo) *next = (__typeof__(getaddrinfo) *)dlsym(RTLD_NEXT, "getaddrinfo");
	if (name && name[0] == 'n' && name[1] && !name[1 + strspn(name + 1, "0123456789")])
		name = "127.0.0.1";
	return next(name, service, req, pai);
}

/* A socket that was to serve both families gets IPv4's loopback, since the nodes' names lead there. */
static void to_loopback(int fd, struct in6_addr *address)
{
	int only_v6 = 1;
	socklen_t size = sizeof only_v6;
	getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &size);
	if (only_v6 || IN6_IS_ADDR_LOOPBACK(address))
		*address = in6addr_loopback;
	else
		inet_pton(AF_INET6, "::ffff:127.0.0.1", address);
}

int bind(int fd, __CONST_SOCKADDR_ARG addr, socklen_t len)
{
	struct sockaddr_storage copy = { 0 };
	if (len > sizeof copy) {
		errno = EINVAL;
		return -1;
	}
	memcpy(&copy, addr.__sockaddr__, len);
	if (copy.ss_family == AF_INET)
		((struct sockaddr_in *)&copy)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	else if (copy.ss_family == AF_INET6)
		to_loopback(fd, &((struct sockaddr_in6 *)&copy)->sin6_addr);
	return (int)syscall(SYS_bind, fd, &copy, len);
}

/* The file is named for the process and its start time, so a reused pid gets a new one. */
static int open_mask(pid_t pid, int flags)
{
	char path[PATH_MAX];
	char line[1024] = "";
	pid = pid ? pid : getpid();
	(void)snprintf(path, sizeof path, "/proc/%d/stat", pid);
	int fd = open(path, O_RDONLY);
	if (fd < 0)
		return -1;
	ssize_t got = read(fd, line, sizeof line - 1);
	close(fd);
	const char *field = got > 0 ? strrchr(line, ')') : NULL;
	for (int i = 0; field && i < FIELDS_BEFORE_START_TIME; i++)
		field = strchr(field + 1, ' ');
	(void)snprintf(path, sizeof path, "%s/%d.%ld", masks, pid, field ? strtol(field, NULL, 10) : 0);
	return open(path, flags, 0666);
}

int sched_setaffinity(pid_t pid, size_t cpusetsize, const cpu_set_t *cpuset)
{
	/* The constructors of libraries that load before ours see only the real CPUs, and get no say. */
	if (!mask_bytes)
		return 0;
	int fd = cpusetsize < mask_bytes ? -1 : open_mask(pid, O_WRONLY | O_CREAT);
	if (fd < 0)
		return -1;
	fchmod(fd, 0666); /* Root writes it first, and the task's user may write it again. */
	ssize_t written = write(fd, cpuset, mask_bytes);
	close(fd);
	return written == (ssize_t)mask_bytes ? 0 : -1;
}

int sched_getaffinity(pid_t pid, size_t cpusetsize, cpu_set_t *cpuset)
{
	if (cpusetsize < mask_bytes) {
		errno = EINVAL;
		return -1;
	}
	memset(cpuset, 0, cpusetsize);
	int fd = open_mask(pid, O_RDONLY);
	if (fd < 0 || read(fd, cpuset, mask_bytes) != (ssize_t)mask_bytes)
		memset(cpuset, 0xff, mask_bytes);
	if (fd >= 0)
		close(fd);
	return 0;
}
