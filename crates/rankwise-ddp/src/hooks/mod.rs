//! Communication hooks: the ways to average a bucket over the ranks.

mod all_reduce;
mod comm_hook;
mod half_precision;
mod power_sgd;

pub use self::all_reduce::AllReduce;
pub use self::comm_hook::CommHook;
pub use self::half_precision::{BF16, F16};
pub use self::power_sgd::PowerSgd;
