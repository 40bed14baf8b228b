/* Preloaded into srun, it makes the request for a step's layout fail as if the controller had gone. */
#include <stddef.h>

void *slurm_job_step_layout_get(void *step)
{
	(void)step;
	return NULL;
}
