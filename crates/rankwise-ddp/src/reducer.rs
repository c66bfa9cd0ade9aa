//! The state of a training step: which gradients have arrived, and where each bucket is.
//!
//! This is the counterpart of c10d's `Reducer`. It knows nothing of the backend, so it is compiled once.
//! In each step, a bucket goes through these stages:
//!
//! 1. **Filling.** It is in `buckets`, and gradients are added to it.
//! 2. **Started.** Its parameters are all ready and every earlier bucket has started, so it has been
//!    passed to the hook. The hook's work is in `started`.
//! 3. **Averaged.** [`Reducer::finish`] has put it back in `buckets`, where it can be read.
//!
//! Buckets start strictly in order, so that all ranks make their collectives in the same order.

use std::ops::Range;

use rankwise::{Buffer, BufferMut, Chain, Device, Error, Result};

use crate::bucket::Bucket;
use crate::error::invalid_argument;
use crate::math::{self, Slice, SliceMut};

/// Runs the hook on a bucket.
pub(crate) type StartBucket<'a> = &'a mut dyn FnMut(Bucket) -> Result<Chain<Bucket>>;

pub(crate) struct Reducer {
    /// In the order of the forward pass.
    parameters: Vec<Parameter>,
    /// An entry is `None` while the hook has that bucket.
    buckets: Vec<Option<Bucket>>,
    /// The hook's work for the buckets that have started, which are always the first few.
    started: Vec<Chain<Bucket>>,
    /// For each bucket, how many of its parameters are not ready yet.
    pending: Vec<usize>,
    /// Whether the buckets hold averages, as they do from `finish` until the next gradient.
    has_averages: bool,
}

struct Parameter {
    bucket: usize,
    /// The elements of the bucket that hold its gradient.
    range: Range<usize>,
    /// Whether it has had a gradient in this step. The first overwrites the last step's average, and
    /// later ones are added.
    has_gradient: bool,
    /// Whether it has had its last gradient of this step.
    is_ready: bool,
}

impl Reducer {
    pub fn new(buckets: Vec<Bucket>) -> Self {
        let mut parameters = Vec::new();
        for bucket in &buckets {
            for part in &bucket.parts {
                parameters.push(Parameter {
                    bucket: bucket.index,
                    range: part.range.clone(),
                    has_gradient: false,
                    is_ready: false,
                });
            }
        }
        // The buckets list the parameters from the last to the first.
        parameters.reverse();
        Self {
            parameters,
            pending: buckets.iter().map(|bucket| bucket.parts.len()).collect(),
            buckets: buckets.into_iter().map(Some).collect(),
            started: Vec::new(),
            has_averages: false,
        }
    }

    pub fn parameter_count(&self) -> usize {
        self.parameters.len()
    }

    pub fn bucket_count(&self) -> usize {
        self.buckets.len()
    }

    /// Fails unless `given` lists the number of elements of each parameter.
    pub fn check_parameter_lens(&self, given: &[usize]) -> Result<()> {
        let built: Vec<_> = self.parameters.iter().map(|parameter| parameter.range.len()).collect();
        if given != built {
            return Err(invalid_argument(format!(
                "the parameters have {given:?} elements, but their shapes had {built:?}"
            )));
        }
        Ok(())
    }

    /// Adds `gradient` to this step's gradient of parameter number `index`.
    pub fn accumulate(
        &mut self,
        device: &Device,
        index: usize,
        gradient: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        let adds = self.parameter(index)?.has_gradient;
        let target = self.gradient_mut(index)?;
        math::import(device, target, gradient, adds).map_err(|error| in_gradient(error, index))?;
        self.parameters[index].has_gradient = true;
        self.has_averages = false;
        Ok(())
    }

    /// Copies the average gradient of parameter number `index` to `gradient`.
    pub fn read(
        &self,
        device: &Device,
        index: usize,
        gradient: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        let average = self.average(index)?;
        math::export(device, gradient, average).map_err(|error| in_gradient(error, index))
    }

    /// Notes that the gradient that was just accumulated for this parameter is its last of the step.
    pub fn mark_ready(&mut self, index: usize) {
        let parameter = &mut self.parameters[index];
        parameter.is_ready = true;
        self.pending[parameter.bucket] -= 1;
    }

    /// Starts buckets in order, up to the first that still has a pending parameter.
    pub fn start_ready_buckets(&mut self, start: StartBucket<'_>) -> Result<()> {
        for index in self.started.len()..self.buckets.len() {
            if self.pending[index] > 0 {
                break;
            }
            // A bucket that is neither here nor started was lost while the hook unwound.
            let Some(bucket) = self.buckets[index].take() else {
                return Err(invalid_argument("the hook has panicked; make a new DataParallel"));
            };
            self.started.push(start(bucket)?);
        }
        Ok(())
    }

    /// Starts the remaining buckets, makes the stream of `device` wait for all, and ends the step.
    pub fn finish(&mut self, device: &Device, start: StartBucket<'_>) -> Result<()> {
        for parameter in &mut self.parameters {
            // Without a new gradient, the parameter's range still holds the last step's average.
            if !parameter.has_gradient
                && let Some(bucket) = &mut self.buckets[parameter.bucket]
            {
                math::zero(device, SliceMut::new(&mut bucket.values, &parameter.range))?;
            }
            parameter.has_gradient = false;
            parameter.is_ready = false;
        }
        self.pending.fill(0);
        self.start_ready_buckets(start)?;

        for (index, work) in self.started.drain(..).enumerate() {
            let mut bucket = work.stream_wait(device)?;
            let expected_len = bucket.parts.last().map_or(0, |last| last.range.end);
            if bucket.index != index || bucket.values.len() != expected_len {
                return Err(invalid_argument(format!(
                    "the hook did not give bucket {index} back at its own size"
                )));
            }
            bucket.step += 1;
            self.pending[index] = bucket.parts.len();
            self.buckets[index] = Some(bucket);
        }
        self.has_averages = true;
        Ok(())
    }

    fn parameter(&self, index: usize) -> Result<&Parameter> {
        self.parameters.get(index).ok_or_else(|| {
            let count = self.parameters.len();
            invalid_argument(format!("there is no parameter {index}; there are {count}"))
        })
    }

    /// The place for a parameter's gradient, unless it has had its last one. `index` must be valid.
    fn gradient_mut(&mut self, index: usize) -> Result<SliceMut<'_>> {
        let parameter = &self.parameters[index];
        match &mut self.buckets[parameter.bucket] {
            Some(bucket) if !parameter.is_ready => {
                Ok(SliceMut::new(&mut bucket.values, &parameter.range))
            }
            _ => Err(invalid_argument(format!(
                "parameter {index} is ready already; call finish, or use accumulate for all but \
                 its last gradient"
            ))),
        }
    }

    /// A parameter's average gradient, if the step has finished.
    fn average(&self, index: usize) -> Result<Slice<'_>> {
        let parameter = self.parameter(index)?;
        match &self.buckets[parameter.bucket] {
            Some(bucket) if self.has_averages => Ok(Slice::new(&bucket.values, &parameter.range)),
            _ => Err(invalid_argument("the averages are not there yet; call finish first")),
        }
    }
}

fn in_gradient(error: Error, parameter: usize) -> Error {
    error.context(format_args!("the gradient of parameter {parameter}"))
}
