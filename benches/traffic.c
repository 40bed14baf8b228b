/* The traffic of three kinds of job, with no work between. Rank 0 prints the seconds of one step.
 *
 *   traffic halo ROWS   exchanges with the four neighbours on a periodic grid of so many rows
 *   traffic ring        one all-reduce over all ranks
 *   traffic train TP PP an all-reduce in each tensor and each data group, and a message to the next stage
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { UNIT = 64 << 10, STEPS = 8, FACE = 4, RING = 32, PIPELINE = 2, DATA = 8, TENSOR = 40 };

static char *sent, *received;

static void all_reduce(int units, MPI_Comm group)
{
	MPI_Allreduce(sent, received, units * UNIT / (int)sizeof(int), MPI_INT, MPI_BOR, group);
}

/* Sends to both neighbours along each of the grid's first dimensions at once. */
static void exchange(int units, MPI_Comm grid, int dimensions)
{
	int faces = 2 * dimensions;
	MPI_Request *requests = calloc((size_t)2 * faces, sizeof *requests);
	MPI_Status statuses[8];

	for (int face = 0; face < faces; face++) {
		int from = 0, to = 0;

		MPI_Cart_shift(grid, face / 2, face % 2 ? 1 : -1, &from, &to);
		MPI_Irecv(received + (size_t)face * units * UNIT, units * UNIT, MPI_CHAR, from, face, grid, &requests[face]);
		MPI_Isend(sent, units * UNIT, MPI_CHAR, to, face, grid, &requests[faces + face]);
	}
	MPI_Waitall(2 * faces, requests, statuses);
	free(requests);
}

int main(int argc, char **argv)
{
	int size = 0, rank = 0, wraps[] = { 1, 1, 1 };
	int first = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 1;
	int second = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 1;
	double start = 0;
	MPI_Comm plane, mesh, data, tensor;

	MPI_Init(&argc, &argv);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	sent = calloc(TENSOR, UNIT);
	received = calloc(TENSOR, UNIT);
	MPI_Cart_create(MPI_COMM_WORLD, 2, (int[]){ first, size / first }, wraps, 0, &plane);
	MPI_Cart_create(MPI_COMM_WORLD, 3, (int[]){ second, size / first / second, first }, wraps, 0, &mesh);
	MPI_Cart_sub(mesh, (int[]){ 0, 1, 0 }, &data);
	MPI_Cart_sub(mesh, (int[]){ 0, 0, 1 }, &tensor);
	/* The first step makes the connections, and is not timed. */
	for (int step = 0; step <= STEPS; step++) {
		if (strcmp(argv[1], "halo") == 0) {
			exchange(FACE, plane, 2);
		} else if (strcmp(argv[1], "ring") == 0) {
			all_reduce(RING, MPI_COMM_WORLD);
		} else {
			all_reduce(TENSOR, tensor);
			exchange(PIPELINE / 2, mesh, 1);
			all_reduce(DATA, data);
		}
		MPI_Barrier(MPI_COMM_WORLD);
		if (step == 0)
			start = MPI_Wtime();
	}
	if (rank == 0)
		printf("%f\n", (MPI_Wtime() - start) / STEPS);
	return MPI_Finalize();
}
