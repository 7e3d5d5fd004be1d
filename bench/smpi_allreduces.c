/* bench_simulator's ten allreduces of 4 KiB, for SimGrid's SMPI. */

#include <mpi.h>

enum { kCalls = 10, kCount = 1024 };

int main(int argc, char** argv) {
  float data[kCount];
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (int call = 0; call < kCalls; ++call) {
    for (int i = 0; i < kCount; ++i) data[i] = 1;
    MPI_Allreduce(MPI_IN_PLACE, data, kCount, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (data[kCount - 1] != (float)ranks) return 1;
  }
  MPI_Finalize();
  return 0;
}
