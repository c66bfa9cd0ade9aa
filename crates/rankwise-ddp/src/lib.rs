//! Data-parallel training: gradients go into buckets, which are averaged over the ranks while the
//! backward pass goes on.
//!
//! ```
//! use rankwise::Device;
//! use rankwise_ddp::{DataParallel, hooks};
//!
//! rankwise::local(2, |_| Ok(Device::host()), |group| {
//!     let shapes: [&[usize]; 2] = [&[2, 3], &[3]];
//!     let mut parallel = DataParallel::builder(&group).hook(hooks::BF16).build(shapes)?;
//!     let mut gradients = [vec![group.rank() as f32; 6], vec![1.0; 3]];
//!     for index in [1, 0] {
//!         parallel.ready(index, &gradients[index])?;
//!     }
//!     parallel.finish()?;
//!     parallel.read(0, &mut gradients[0])?;
//!     assert_eq!(gradients[0], [0.5; 6]);
//!     Ok(())
//! })?;
//! # Ok::<(), rankwise::Error>(())
//! ```
//!
//! Gradients are `f32`, `bf16` or `f16`, on the host or on a CUDA GPU. Buckets hold them as `f32`.

mod bucket;
mod error;
pub mod hooks;
mod math;
mod parallel;
mod reducer;

pub use crate::bucket::Bucket;
pub use crate::hooks::CommHook;
pub use crate::parallel::{Builder, DataParallel};
