/* Preloaded into slurmd, it makes the planner go wrong at the moment when it writes its answer.
 *
 * The file "fault" in the cluster's directory has up to three lines: what is to happen, and for
 * "replace" a text of the answer and what takes its place. "wait" writes the planner's process id
 * to masks/planner, and goes on once that file is gone. */
#define _GNU_SOURCE
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LINE = 256 };

static char fault_file[PATH_MAX], pid_file[PATH_MAX];

/* Read at load, because slurmstepd clears its environment. */
__attribute__((constructor)) static void find_files(void)
{
	const char *masks = getenv("CLUSTER_MASKS");
	(void)snprintf(fault_file, sizeof fault_file, "%s/../fault", masks ? masks : "/nonexistent");
	(void)snprintf(pid_file, sizeof pid_file, "%s/planner", masks ? masks : "/nonexistent");
}

static ssize_t put(int fd, const void *bytes, size_t count)
{
	return syscall(SYS_write, fd, bytes, count);
}

static void await_release(void)
{
	FILE *file = fopen(pid_file, "w");
	if (!file || fprintf(file, "%d\n", getpid()) < 0 || fclose(file))
		abort();
	while (access(pid_file, F_OK) == 0)
		usleep(1000);
}

ssize_t write(int fd, const void *buf, size_t n)
{
	char name[16] = "", what[LINE] = "", old[LINE] = "", new[LINE] = "";
	FILE *file = NULL;
	if (prctl(PR_GET_NAME, name) || strcmp(name, "topobind-plan") != 0)
		return put(fd, buf, n);
	file = fopen(fault_file, "r");
	if (!file || fscanf(file, "%255[^\n]\n%255[^\n]\n%255[^\n]", what, old, new) < 1 || fclose(file))
		return put(fd, buf, n);

	if (strcmp(what, "abort") == 0)
		abort();
	if (strcmp(what, "exit") == 0)
		_exit(0);
	if (strcmp(what, "wait") == 0)
		await_release();
	while (strcmp(what, "loop") == 0)
		getppid();
	while (strcmp(what, "flood") == 0)
		put(fd, buf, n);
	const char *found = strcmp(what, "replace") == 0 ? memmem(buf, n, old, strlen(old)) : NULL;
	if (!found)
		return put(fd, buf, n);
	size_t before = found - (const char *)buf;
	put(fd, buf, before);
	put(fd, new, strlen(new));
	put(fd, found + strlen(old), n - before - strlen(old));
	return (ssize_t)n;
}
