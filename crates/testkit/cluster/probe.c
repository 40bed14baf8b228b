/* A task that prints what it was given, on one line of tab-separated NAME=VALUE fields:
 * its CPUs, the GPU device files that its cgroup lets it open, the mode of its memory policy, and the
 * variables about GPUs. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LONGEST = 4096 };

static const char *const SHOWN[] = {
	"SLURM_PROCID=", "SLURM_LOCALID=", "SLURM_NODEID=", "SLURMD_NODENAME=", "SLURM_STEP_GPUS=",
	"SLURM_GPUS_ON_NODE=", "SLURM_CPU_BIND_LIST=", "TOPOBIND_", "ROCR_", "HIP_", "CUDA_",
	"GPU_DEVICE_ORDINAL=", "OTHER_PLUGIN=", "RANK=", "WORLD_SIZE=", "MASTER_", "UCX_NET_DEVICES=",
	"LOCAL_RANK=", "LOCAL_WORLD_SIZE=", "JAX_", "NODE_RANK=", "PET_", "OMP_",
};

/* srun mixes the lines of its tasks if they are longer than 1,024 bytes. */
static const char LEFT_OUT[] = "TOPOBIND_VARIABLES=";

static int begins(const char *text, const char *start)
{
	return strncmp(text, start, strlen(start)) == 0;
}

int main(void)
{
	static char line[1 << 16];
	if (setvbuf(stdout, line, _IOFBF, sizeof line))
		return 1;

	cpu_set_t cpus;
	if (sched_getaffinity(0, sizeof cpus, &cpus))
		return 1;
	printf("task\tcpus=");
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cpus))
			printf("%d,", cpu);

	/* No driver stands behind the files: ENXIO means that the cgroup let the call through. */
	printf("\topens=");
	for (int gpu = 0; gpu < 8; gpu++) {
		char path[64];
		(void)snprintf(path, sizeof path, "/dev/dri/renderD%d", 128 + gpu);
		if (access("/dev/dri/simulated", F_OK) == 0 && (open(path, O_RDWR) >= 0 || errno == ENXIO))
			printf("%d,", gpu);
	}

	int mode = -1;
	syscall(SYS_get_mempolicy, &mode, NULL, 0, NULL, 0);
	printf("\tmemory=%d", mode);

	for (char **entry = environ; *entry; entry++)
		for (size_t i = 0; i < sizeof SHOWN / sizeof *SHOWN; i++)
			if (begins(*entry, SHOWN[i]) && !begins(*entry, LEFT_OUT))
				printf("\t%.*s", (int)MIN(strcspn(*entry, "\t\n"), LONGEST), *entry);
	printf("\n");
	return 0;
}
