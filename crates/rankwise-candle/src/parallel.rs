//! Data-parallel training of `Var`s.

use candle_core::backprop::GradStore;
use candle_core::{DType, Var};
use rankwise::{AnyBackend, CommBackend};
use rankwise_ddp::Builder;

use crate::error::Result;
use crate::group::TensorGroup;
use crate::storage::{Input, Output};

/// Averages the gradients of a set of `Var`s over the ranks, in `f32`.
///
/// candle has no backward hooks, so the buckets start after `backward()`.
///
/// ```
/// use candle_core::{Device, Var};
/// use rankwise_candle::{DataParallel, TensorGroup};
///
/// let group = TensorGroup::from_env(&Device::Cpu)?;
/// let weight = Var::new(&[1.0_f32, 2.0], group.device())?;
/// let mut parallel = DataParallel::new(&group, vec![weight.clone()])?;
/// let mut gradients = weight.sqr()?.sum_all()?.backward()?;
/// parallel.average(&mut gradients)?;
/// # Ok::<(), rankwise_candle::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "DistributedDataParallel", alias = "DDP")]
pub struct DataParallel<B: CommBackend = AnyBackend> {
    vars: Vec<Var>,
    buckets: rankwise_ddp::DataParallel<B>,
}

impl<B: CommBackend> DataParallel<B> {
    /// Sets `vars` on every rank to the values that they have on rank 0.
    ///
    /// All ranks must list the `vars` in the same order. The order of `VarMap::all_vars` differs between
    /// processes, so sort them by name.
    #[track_caller]
    pub fn new(group: &TensorGroup<B>, vars: Vec<Var>) -> Result<Self> {
        Self::with_options(group, vars, |builder| builder)
    }

    /// Like [`new`](Self::new), with the hook or the bucket size that `choose` sets on the builder.
    #[track_caller]
    pub fn with_options(
        group: &TensorGroup<B>,
        vars: Vec<Var>,
        choose: impl FnOnce(Builder<B>) -> Builder<B>,
    ) -> Result<Self> {
        let builder = choose(rankwise_ddp::DataParallel::builder(group.group()));
        let buckets = builder.build(vars.iter().map(|var| var.dims()))?;
        for var in &vars {
            var.set(&group.broadcast(var, 0)?)?;
        }
        Ok(Self { vars, buckets })
    }

    /// Adds `gradients` to those of the next [`average`](Self::average), and communicates nothing.
    pub fn accumulate(&mut self, gradients: &GradStore) -> Result<()> {
        for (index, var) in self.vars.iter().enumerate() {
            if let Some(gradient) = gradients.get(var) {
                self.buckets.accumulate(index, &Input::new(&gradient.to_dtype(DType::F32)?)?)?;
            }
        }
        Ok(())
    }

    /// Replaces each `Var`'s gradient with the average over the ranks. A `Var` without a gradient
    /// on this rank contributes zeros, and gets the average like the others.
    #[track_caller]
    pub fn average(&mut self, gradients: &mut GradStore) -> Result<()> {
        // The buckets start from the last parameter, so this order lets the first ones start early.
        for (index, var) in self.vars.iter().enumerate().rev() {
            if let Some(gradient) = gradients.get(var) {
                self.buckets.ready(index, &Input::new(&gradient.to_dtype(DType::F32)?)?)?;
            }
        }
        self.buckets.finish()?;
        for (index, var) in self.vars.iter().enumerate() {
            let mut average = Output::new(var.shape(), DType::F32, var.device())?;
            self.buckets.read(index, &mut average)?;
            gradients.insert(var, average.into_tensor().to_dtype(var.dtype())?);
        }
        Ok(())
    }
}
