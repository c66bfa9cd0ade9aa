//! Collectives on [candle](candle_core)'s tensors, and data-parallel training of its `Var`s.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use rankwise::ReduceOp;
//! use rankwise_candle::TensorGroup;
//!
//! let group = TensorGroup::from_env(&Device::Cpu)?;
//! let partial = Tensor::new(&[[1.0_f32, 2.0]], group.device())?;
//! let total = group.all_reduce(&partial, ReduceOp::Sum)?;
//! assert_eq!(group.all_gather(&total, 1)?.dims(), [1, 2 * group.size()]);
//! # Ok::<(), rankwise_candle::Error>(())
//! ```
//!
//! The `cuda` feature adds CUDA tensors.

mod autograd;
mod device;
mod error;
mod group;
mod link;
mod parallel;
mod storage;

pub use crate::device::group_device;
pub use crate::error::{Error, Result};
pub use crate::group::TensorGroup;
pub use crate::link::TensorLink;
pub use crate::parallel::DataParallel;
