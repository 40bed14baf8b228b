/* Preloaded into slurmd, it makes the PMIx library claim another release. */
#ifndef RELEASE
#define RELEASE "99.0.0"
#endif

const char *PMIx_Get_version(void)
{
	return "OpenPMIx " RELEASE;
}
