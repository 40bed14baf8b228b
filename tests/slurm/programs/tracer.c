/* Tries to trace a process. Exits with 0 if it may, and with 1 if the kernel forbids it. */
#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/types.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		return 2;
	if (ptrace(PTRACE_SEIZE, (pid_t)strtol(argv[1], NULL, 10), NULL, NULL) == 0)
		return 0;
	return errno == EPERM ? 1 : 2;
}
