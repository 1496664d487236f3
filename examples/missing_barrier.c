// Rank 0 writes a file that the others read. With -DFIXED, a barrier keeps them from coming too early.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, job = getpid(), steps = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Bcast(&job, 1, MPI_INT, 0, MPI_COMM_WORLD);
    char path[64];
    snprintf(path, sizeof path, "settings.%d", job);

    if (rank == 0) {
        FILE *file = fopen(path, "w");
        fprintf(file, "42\n");
        fclose(file);
    }
#ifdef FIXED
    MPI_Barrier(MPI_COMM_WORLD);
#endif
    if (rank != 0) {
        usleep(100000);  // Its own set-up, which is nearly always slower.
        FILE *file = fopen(path, "r");
        if (!file || fscanf(file, "%d", &steps) != 1) abort();
        fclose(file);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) unlink(path);
    return MPI_Finalize();
}
