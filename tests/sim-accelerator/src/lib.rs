//! A stand-in for an accelerator, for tests on machines without one.
//!
//! Its memory is host memory, and its streams are threads that sleep before each task. So work that
//! is not ordered by events really does run out of order, and freed memory is overwritten.

mod backend;
mod device;

pub use backend::{Sim, SimComm};
pub use device::{PER_THREAD, SimDevice};

rankwise_backend::export_backend!(Sim);
