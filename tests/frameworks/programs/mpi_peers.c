/* Prints its rank, its node, the sum of all ranks, and the mask of the ranks that MPI finds on its node. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	int rank = 0;
	int sum = 0;
	unsigned peers = 0;
	MPI_Comm node;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
	unsigned own = 1U << rank;
	MPI_Allreduce(&own, &peers, 1, MPI_UNSIGNED, MPI_BOR, node);
	printf("result %d %s %d 0x%x\n", rank, getenv("SLURMD_NODENAME"), sum, peers);
	return MPI_Finalize();
}
