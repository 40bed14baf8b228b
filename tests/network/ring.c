/* Each rank sends so many bytes to the next, and then to the one before. Rank 0 prints the seconds. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	int rank = 0;
	int size = 0;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	int bytes = (int)strtol(argv[1], NULL, 0);
	char *data = calloc(2, bytes);
	int neighbours[] = {(rank + 1) % size, (rank + size - 1) % size};
	double start = 0;
	/* The first turn only makes the connections. */
	for (int turn = 0; turn < 2; turn++) {
		int count = turn ? bytes : 1;
		MPI_Barrier(MPI_COMM_WORLD);
		start = MPI_Wtime();
		for (int way = 0; way < 2; way++)
			MPI_Sendrecv(data, count, MPI_CHAR, neighbours[way], 0, data + bytes, count, MPI_CHAR,
				     neighbours[1 - way], 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("%f\n", MPI_Wtime() - start);
	free(data);
	return MPI_Finalize();
}
