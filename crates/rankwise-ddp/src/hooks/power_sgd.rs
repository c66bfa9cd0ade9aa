//! PowerSGD (Vogels, Karimireddy and Jaggi, 2019).
//!
//! Each gradient matrix `M` is approximated by two factors, as `M ≈ PᵀQ`. Both are stored with `rank`
//! rows, so they are the transposes of the paper's. One step is:
//!
//! 1. Add the residual of the last step to the gradient, which gives `M` (error feedback).
//! 2. Compute `P = QMᵀ` with the last step's `Q` (a warm start), and all-reduce `P`.
//! 3. Make the rows of `P` orthonormal, compute `Q = PM`, and all-reduce `Q`.
//! 4. Return `PᵀQ` as the gradient, and keep `M - PᵀQ` as the residual.
//!
//! The parameters that are not compressed travel in the buffer of the `P`s, and so are averaged exactly
//! by the first all-reduce.

use std::ops::Range;

use rankwise::ReduceOp::Avg;
use rankwise::{Chain, CommBackend, DType, Device, DeviceBuffer, ProcessGroup, Result};

use super::all_reduce::AllReduce;
use super::comm_hook::CommHook;
use crate::bucket::Bucket;
use crate::error::invalid_argument;
use crate::math::{self, MatmulShape, Slice, SliceMut};

/// Sends each matrix as two low-rank factors, which one step of power iteration finds from those of
/// the last training step. What the factors miss is added to the next step's gradient.
///
/// A parameter counts as a matrix of its first dimension by all the others. Vectors, and matrices that
/// would not shrink by half, are sent uncompressed.
#[derive(Clone, Copy, Debug)]
pub struct PowerSgd {
    rank: usize,
    exact_steps: u64,
}

impl PowerSgd {
    /// A hook that approximates each matrix by one of this matrix rank. Values of 1 to 4 are usual.
    #[doc(alias = "matrix_approximation_rank")]
    pub fn new(rank: usize) -> Result<Self> {
        if rank == 0 {
            return Err(invalid_argument("PowerSGD's factors need a rank of at least 1"));
        }
        Ok(Self { rank, exact_steps: 0 })
    }

    /// Averages exactly for the first `steps`, in which training is most sensitive to errors.
    #[must_use]
    #[doc(alias = "start_powerSGD_iter")]
    pub fn after(self, steps: u64) -> Self {
        Self { exact_steps: steps, ..self }
    }
}

impl<B: CommBackend> CommHook<B> for PowerSgd {
    fn run(&mut self, group: &ProcessGroup<B>, mut bucket: Bucket) -> Result<Chain<Bucket>> {
        if bucket.step < self.exact_steps {
            return AllReduce.run(group, bucket);
        }
        let state = match bucket.take_hook_state::<State>() {
            Some(state) => state,
            None => State::new(&bucket, self.rank, group.device())?,
        };
        if state.compressor.matrices.is_empty() {
            return AllReduce.run(group, bucket.with_hook_state(state));
        }

        let State { mut compressor, mut p, mut q } = state;
        compressor.compute_p(group.device(), &mut p, &q, &bucket.values)?;
        let p_work = group.start().all_reduce(p, Avg)?;
        let group = group.clone();
        Ok(p_work.and_then(move |mut p, device| {
            compressor.compute_q(device, &mut q, &mut p)?;
            let q_work = group.with_stream(device)?.start().all_reduce(q, Avg)?;
            Ok(q_work.then(|mut q, device| {
                compressor.decompress(device, &mut bucket.values, &p, &q)?;
                // If this step overflowed, its result shows that. What is kept for the next step must
                // be finite, or every later step would overflow too.
                math::zero_non_finite(device, SliceMut::whole(&mut compressor.residual))?;
                math::zero_non_finite(device, SliceMut::whole(&mut q))?;
                Ok(bucket.with_hook_state(State { compressor, p, q }))
            }))
        }))
    }
}

/// What one bucket keeps between steps. The factors are apart from the rest, since each all-reduce
/// takes ownership of its buffer.
struct State {
    compressor: Compressor,
    /// The `P` of every matrix, and the gradients that are not compressed.
    p: DeviceBuffer,
    /// The `Q` of every matrix.
    q: DeviceBuffer,
}

/// The arithmetic of a step, for all the parameters of one bucket.
struct Compressor {
    /// The number of rows of each factor.
    rank: usize,
    matrices: Vec<Matrix>,
    uncompressed: Vec<Uncompressed>,
    /// Laid out like the bucket. It holds `M` during a step, and the residual between steps.
    residual: DeviceBuffer,
}

/// A parameter that is compressed, and where it is in each buffer.
struct Matrix {
    rows: usize,
    columns: usize,
    in_bucket: Range<usize>,
    in_p: Range<usize>,
    in_q: Range<usize>,
}

/// A parameter that is sent as it is, and where it is in each buffer.
struct Uncompressed {
    in_bucket: Range<usize>,
    in_p: Range<usize>,
}

impl State {
    fn new(bucket: &Bucket, rank: usize, device: &Device) -> Result<Self> {
        let mut matrices = Vec::new();
        let mut uncompressed = Vec::new();
        let mut p_len = 0;
        let mut q_len = 0;
        for (_, shape, in_bucket) in bucket.parameters() {
            let rows = shape.first().map_or(1, |&rows| rows.max(1));
            let columns = in_bucket.len() / rows;
            let shrinks_by_half = (rows + columns).saturating_mul(rank) <= in_bucket.len() / 2;
            if shrinks_by_half {
                let in_p = append(&mut p_len, rows * rank);
                let in_q = append(&mut q_len, columns * rank);
                matrices.push(Matrix { rows, columns, in_bucket, in_p, in_q });
            } else {
                let in_p = append(&mut p_len, in_bucket.len());
                uncompressed.push(Uncompressed { in_bucket, in_p });
            }
        }

        // Starting a collective on a buffer makes the buffer's owner stream wait. These buffers get a
        // stream of their own, so that the backward pass is not held up.
        let device = &device.with_new_stream()?;
        let residual = DeviceBuffer::zeroed(device, DType::F32, bucket.values.len())?;
        let p = DeviceBuffer::zeroed(device, DType::F32, p_len)?;
        let initial_q: Vec<_> = (0..q_len).map(math::noise).collect();
        let q = DeviceBuffer::from_slice(device, &initial_q)?;
        Ok(Self { compressor: Compressor { rank, matrices, uncompressed, residual }, p, q })
    }
}

/// Adds `count` elements to a buffer of length `len`, and returns their range.
fn append(len: &mut usize, count: usize) -> Range<usize> {
    let start = *len;
    *len += count;
    start..*len
}

impl Compressor {
    /// Adds the gradients to the residual, which gives `M`, and computes `P = QMᵀ`.
    fn compute_p(
        &mut self,
        device: &Device,
        p: &mut DeviceBuffer,
        q: &DeviceBuffer,
        gradients: &DeviceBuffer,
    ) -> Result<()> {
        for Matrix { rows, columns, in_bucket, in_p, in_q } in &self.matrices {
            let residual = SliceMut::new(&mut self.residual, in_bucket);
            math::add_scaled(device, residual, 1.0, Slice::new(gradients, in_bucket))?;

            let m = Slice::new(&self.residual, in_bucket);
            let shape = MatmulShape::new(self.rank, *columns, *rows).with_right_transposed();
            math::matmul(device, SliceMut::new(p, in_p), Slice::new(q, in_q), m, shape)?;
        }
        for Uncompressed { in_bucket, in_p } in &self.uncompressed {
            math::copy(device, SliceMut::new(p, in_p), Slice::new(gradients, in_bucket))?;
        }
        Ok(())
    }

    /// Makes the rows of `P` orthonormal, and computes `Q = PM`.
    fn compute_q(&self, device: &Device, q: &mut DeviceBuffer, p: &mut DeviceBuffer) -> Result<()> {
        for Matrix { rows, columns, in_bucket, in_p, in_q } in &self.matrices {
            math::orthonormalize(device, SliceMut::new(p, in_p), *rows)?;

            let m = Slice::new(&self.residual, in_bucket);
            let shape = MatmulShape::new(self.rank, *rows, *columns);
            math::matmul(device, SliceMut::new(q, in_q), Slice::new(p, in_p), m, shape)?;
        }
        Ok(())
    }

    /// Writes `PᵀQ` to the gradients, and subtracts it from `M`, which leaves the residual.
    fn decompress(
        &mut self,
        device: &Device,
        gradients: &mut DeviceBuffer,
        p: &DeviceBuffer,
        q: &DeviceBuffer,
    ) -> Result<()> {
        for Matrix { rows, columns, in_bucket, in_p, in_q } in &self.matrices {
            let gradient = SliceMut::new(gradients, in_bucket);
            let shape = MatmulShape::new(*rows, self.rank, *columns).with_left_transposed();
            math::matmul(device, gradient, Slice::new(p, in_p), Slice::new(q, in_q), shape)?;

            let m = SliceMut::new(&mut self.residual, in_bucket);
            math::add_scaled(device, m, -1.0, Slice::new(gradients, in_bucket))?;
        }
        for Uncompressed { in_bucket, in_p } in &self.uncompressed {
            math::copy(device, SliceMut::new(gradients, in_bucket), Slice::new(p, in_p))?;
        }
        Ok(())
    }
}
