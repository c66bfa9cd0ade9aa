//! Data-parallel training of `Var`s.

use std::collections::BTreeMap;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::VarMap;
use rankwise::{AnyBackend, CommBackend, ErrorKind};
use rankwise_ddp::Builder;
use rankwise_util::hash;

use crate::error::{Result, invalid_argument};
use crate::group::TensorGroup;
use crate::storage::{Input, Output};

/// This many of a `Var`'s first elements tell it from another.
const SAMPLE_LEN: usize = 256;

/// Averages the gradients of a set of `Var`s over the ranks, in `f32`.
///
/// candle has no backward hooks, so the buckets start after `backward()`.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_nn::{Init, VarMap};
/// use rankwise_candle::{DataParallel, TensorGroup};
///
/// let group = TensorGroup::from_env(&Device::Cpu)?;
/// let vars = VarMap::new();
/// let weight = vars.get(2, "weight", Init::Const(1.0), DType::F32, group.device())?;
/// let mut parallel = DataParallel::from_var_map(&group, &vars)?;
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
    /// Takes the `Var`s that `var_map` has now, and sets them on every rank to the values that they have on
    /// rank 0. They are matched by name, and all ranks must have the same names and shapes. An empty map is refused.
    ///
    /// So `group` must have only ranks with copies of the same weights, such as those along a mesh's "dp".
    /// Given ranks with different shards or experts, this would overwrite them all with rank 0's.
    #[track_caller]
    pub fn from_var_map(group: &TensorGroup<B>, var_map: &VarMap) -> Result<Self> {
        Self::from_var_map_with_options(group, var_map, |builder| builder)
    }

    /// Like [`from_var_map`](Self::from_var_map), with the hook or the bucket size that `choose` sets on the
    /// builder.
    #[track_caller]
    pub fn from_var_map_with_options(
        group: &TensorGroup<B>,
        var_map: &VarMap,
        choose: impl FnOnce(Builder<B>) -> Builder<B>,
    ) -> Result<Self> {
        let vars = var_map.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        let by_name = BTreeMap::from_iter(vars);
        check_same_names(group, &by_name)?;
        if by_name.is_empty() {
            let message =
                "the VarMap is empty, so no gradient would be averaged; build the model first";
            return Err(group
                .group()
                .__add_context("from_var_map", invalid_argument(message))
                .into());
        }
        Self::build(group, by_name.into_values().collect(), choose)
    }

    /// Like [`from_var_map`](Self::from_var_map), but the `vars` are matched by their place in the list.
    ///
    /// A wrong order is an error only if the shapes show it, or if the ranks start from the same values.
    #[track_caller]
    #[deprecated(
        note = "use `from_var_map`: the order of `VarMap::all_vars` differs between processes, which mixes up the weights"
    )]
    pub fn new(group: &TensorGroup<B>, vars: Vec<Var>) -> Result<Self> {
        check_not_permuted(group, &vars)?;
        Self::build(group, vars, |builder| builder)
    }

    /// Like [`new`](Self::new), with the hook or the bucket size that `choose` sets on the builder.
    #[track_caller]
    #[deprecated(note = "use `from_var_map_with_options`, which matches the `Var`s by name")]
    pub fn with_options(
        group: &TensorGroup<B>,
        vars: Vec<Var>,
        choose: impl FnOnce(Builder<B>) -> Builder<B>,
    ) -> Result<Self> {
        check_not_permuted(group, &vars)?;
        Self::build(group, vars, choose)
    }

    #[track_caller]
    fn build(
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
                self.buckets.accumulate(index, &gradient_input(gradient)?)?;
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
                self.buckets.ready(index, &gradient_input(gradient)?)?;
            }
        }
        self.buckets.finish()?;
        for (index, var) in self.vars.iter().enumerate() {
            let mut average =
                Output::new(var.shape(), bucket_input_dtype(var.dtype()), var.device())?;
            self.buckets.read(index, &mut average)?;
            gradients.insert(var, average.into_tensor().to_dtype(var.dtype())?);
        }
        Ok(())
    }
}

/// The type in which the buckets take and return a gradient of `dtype`.
fn bucket_input_dtype(dtype: DType) -> DType {
    if matches!(dtype, DType::BF16 | DType::F16) { dtype } else { DType::F32 }
}

fn gradient_input(gradient: &Tensor) -> Result<Input> {
    Input::new(&gradient.to_dtype(bucket_input_dtype(gradient.dtype()))?)
}

/// Fails on all ranks if a rank's names or shapes differ from those of rank 0.
#[track_caller]
fn check_same_names(
    group: &TensorGroup<impl CommBackend>,
    vars: &BTreeMap<String, Var>,
) -> Result<()> {
    let group = group.group();
    let own: Vec<_> = vars.iter().map(|(name, var)| format!("{name} {:?}", var.dims())).collect();
    let first = group.broadcast_value(Some(&own), 0)?;
    let mut difference = None;
    if own != first {
        let extra = own.iter().find(|var| !first.contains(var));
        let missing = first.iter().find(|var| !own.contains(var));
        difference = Some(match (extra, missing) {
            (Some(extra), Some(missing)) => format!("has {extra}, and lacks {missing}"),
            (Some(extra), None) => format!("has {extra} too"),
            (None, missing) => format!("lacks {}", missing.map_or("a Var", String::as_str)),
        });
    }
    let differences = group.all_gather_value(&difference)?;
    let members = group.members();
    for (difference, member) in differences.iter().zip(members) {
        if let Some(difference) = difference {
            let message = format!(
                "the ranks' VarMaps differ: compared with rank {}, rank {member} {difference}",
                members[0]
            );
            return Err(rankwise::Error::new(ErrorKind::Mismatch, message).into());
        }
    }
    Ok(())
}

/// Fails on all ranks if one has the values of rank 0 in another order, as after all have loaded one file.
#[track_caller]
fn check_not_permuted(group: &TensorGroup<impl CommBackend>, vars: &[Var]) -> Result<()> {
    let own = vars.iter().map(hash_of_sample).collect::<Result<Vec<_>>>()?;
    let all = group.group().all_gather_value(&own)?;
    let sorted = |hashes: &[u64]| {
        let mut hashes = hashes.to_vec();
        hashes.sort_unstable();
        hashes
    };
    let first_sorted = sorted(&all[0]);
    if all.iter().any(|hashes| *hashes != all[0] && sorted(hashes) == first_sorted) {
        let message = "the ranks list the same Vars in different orders, as VarMap::all_vars does; \
                       use DataParallel::from_var_map";
        return Err(rankwise::Error::new(ErrorKind::Mismatch, message).into());
    }
    Ok(())
}

fn hash_of_sample(var: &Var) -> Result<u64> {
    let mut values = Vec::new();
    if var.elem_count() > 0 {
        let sample = var.detach().flatten_all()?.narrow(0, 0, var.elem_count().min(SAMPLE_LEN))?;
        values = sample.to_dtype(DType::F32)?.to_vec1::<f32>()?;
    }
    Ok(hash::of_text(&format!("{:?} {values:?}", var.dims())))
}
