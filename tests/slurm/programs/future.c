/* Preloaded into Slurm's programs, it makes them claim a release that does not exist yet. */
long slurm_api_version(void)
{
	return 99L << 16;
}
