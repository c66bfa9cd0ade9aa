//! The element types and reductions that NCCL has, and its values for them.

use nccl_sys::{ncclDataType_t, ncclRedOp_t, ncclScalarResidence_t};
use rankwise_backend::{BackendInfo, DType, Error, Launch, OpKind, ReduceOp, Result};

use crate::handle::Entered;
use crate::library::{Library, Version};

const REDUCING_OPS: [OpKind; 3] = [OpKind::AllReduce, OpKind::Reduce, OpKind::ReduceScatter];

/// The major compute capability from which a GPU can reduce 8-bit floats.
const FP8_GENERATION: i32 = 9;

/// Adds what `library` has besides the basic types and reductions.
pub fn add_optional_reductions(mut info: BackendInfo, library: &Library) -> BackendInfo {
    if library.api.ncclRedOpCreatePreMulSum.is_ok() && library.api.ncclRedOpDestroy.is_ok() {
        // The 8-bit floats are left out, since NCCL would round the factor to two or three bits.
        let floats = [DType::F16, DType::BF16, DType::F32, DType::F64];
        info = info.with_capability(REDUCING_OPS, &floats, &[ReduceOp::PreMulSum]);
    }
    if library.version >= Version::FP8 && rankwise_cuda::oldest_generation() >= Some(FP8_GENERATION)
    {
        info = info.with_capability(REDUCING_OPS, &[DType::F8E4M3, DType::F8E5M2], ReduceOp::BASIC);
    }
    info
}

/// An `ncclRedOp_t` that is valid until this is dropped.
pub struct Operator<'a> {
    pub raw: ncclRedOp_t,
    /// The communicator that it was made for, unless it is one of NCCL's constants.
    owner: Option<&'a Entered<'a>>,
}

impl<'a> Operator<'a> {
    #[inline]
    pub fn new(
        comm: &'a Entered<'a>,
        launch: &Launch<'_>,
        op: ReduceOp,
        dtype: DType,
    ) -> Result<Self> {
        let raw = match op {
            ReduceOp::Sum => ncclRedOp_t::ncclSum,
            ReduceOp::Prod => ncclRedOp_t::ncclProd,
            ReduceOp::Min => ncclRedOp_t::ncclMin,
            ReduceOp::Max => ncclRedOp_t::ncclMax,
            // Before 2.29.7, a one-rank average can leave the last elements unwritten (NVIDIA/nccl issue
            // 1950). With one rank, the sum is the same.
            ReduceOp::Avg if comm.size() == 1 => ncclRedOp_t::ncclSum,
            ReduceOp::Avg => ncclRedOp_t::ncclAvg,
            ReduceOp::PreMulSum => return Self::premul_sum(comm, launch.premul_factor()?, dtype),
            _ => return Err(Error::unsupported(op)),
        };
        Ok(Self { raw, owner: None })
    }

    fn premul_sum(comm: &'a Entered<'a>, factor: f64, dtype: DType) -> Result<Self> {
        let (Ok(create), Ok(_)) =
            (&comm.api().ncclRedOpCreatePreMulSum, &comm.api().ncclRedOpDestroy)
        else {
            return Err(Error::unsupported(ReduceOp::PreMulSum));
        };
        // An integer, so that the element is aligned.
        let mut scalar = u64::from_ne_bytes(dtype.encode_float(factor)?);
        let mut raw = ncclRedOp_t::ncclSum;
        // SAFETY: `comm` holds the call lock of an open communicator. NCCL copies a scalar on the host
        // before it returns, and writes the operator to a local variable.
        let status = unsafe {
            create(
                &mut raw,
                (&raw mut scalar).cast(),
                data_type(dtype)?,
                ncclScalarResidence_t::ncclScalarHostImmediate,
                comm.handle(),
            )
        };
        comm.settle("ncclRedOpCreatePreMulSum", status)?;
        Ok(Self { raw, owner: Some(comm) })
    }
}

impl Drop for Operator<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(comm) = self.owner {
            // SAFETY: `premul_sum` found this function. `comm` holds the call lock, so even an abort has
            // not freed the communicator. A queued operation has its own copy of the operator.
            unsafe { comm.api().ncclRedOpDestroy(self.raw, comm.handle()) };
        }
    }
}

#[inline]
pub fn data_type(dtype: DType) -> Result<ncclDataType_t> {
    Ok(match dtype {
        DType::I8 => ncclDataType_t::ncclInt8,
        DType::U8 => ncclDataType_t::ncclUint8,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::U32 => ncclDataType_t::ncclUint32,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::U64 => ncclDataType_t::ncclUint64,
        DType::F8E4M3 => ncclDataType_t::ncclFloat8e4m3,
        DType::F8E5M2 => ncclDataType_t::ncclFloat8e5m2,
        DType::F16 => ncclDataType_t::ncclFloat16,
        DType::BF16 => ncclDataType_t::ncclBfloat16,
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::F64 => ncclDataType_t::ncclFloat64,
        _ => return Err(Error::unsupported(dtype)),
    })
}
