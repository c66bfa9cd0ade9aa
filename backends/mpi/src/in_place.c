/* Exports MPI_IN_PLACE to Rust. It is a macro whose value differs between MPIs, and rsmpi lacks it. */
#include <mpi.h>

const void *const rankwise_mpi_in_place = MPI_IN_PLACE;
