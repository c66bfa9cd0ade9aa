//! Real launchers, real MPIs and network namespaces as machines. `just test-cluster` installs and builds what
//! they need, and must run as root.

mod launchers;
mod mpi;
mod network;
mod shell;
mod tcp;
