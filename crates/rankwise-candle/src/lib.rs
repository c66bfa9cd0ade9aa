//! Collectives on [candle](candle_core)'s tensors, tensor-parallel layers, and data-parallel training.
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
mod call;
mod checkpoint;
mod coalesce;
mod collectives;
mod device;
mod error;
mod group;
mod label;
mod launch;
mod layers;
mod link;
mod packed;
mod parallel;
mod start;
mod storage;

pub use crate::checkpoint::Checkpoint;
pub use crate::coalesce::TensorCoalesced;
pub use crate::device::group_device;
pub use crate::error::{Error, Result, find_group_error};
pub use crate::group::TensorGroup;
pub use crate::layers::{ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding};
pub use crate::link::TensorLink;
pub use crate::parallel::DataParallel;
pub use crate::start::{TensorStart, TensorWork};

/// The manual's examples are compiled and run.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/training.md")]
struct Manual;
