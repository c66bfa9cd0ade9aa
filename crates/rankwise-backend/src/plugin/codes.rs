//! Checks at compile time that the Rust enums have the ABI's numbers.
//!
//! The other modules convert an enum with `as u32`, and convert back by indexing its `ALL`. So
//! reordering a variant, or adding one without a constant, would break the ABI unnoticed.

use super::abi::*;
use crate::{DType, ErrorKind, OpKind, ReduceOp};

/// Asserts that each variant has the given number, and that no variant is left out.
macro_rules! assert_codes {
    ($ty:ty: $($variant:ident = $code:ident),* $(,)?) => {
        const _: () = {
            $(assert!(<$ty>::$variant as u32 == $code);)*
            assert!([$($code),*].len() == <$ty>::ALL.len());
        };
    };
}

assert_codes! { DType:
    I8 = RANKWISE_DTYPE_I8, U8 = RANKWISE_DTYPE_U8, I32 = RANKWISE_DTYPE_I32,
    U32 = RANKWISE_DTYPE_U32, I64 = RANKWISE_DTYPE_I64, U64 = RANKWISE_DTYPE_U64,
    F16 = RANKWISE_DTYPE_F16, BF16 = RANKWISE_DTYPE_BF16, F32 = RANKWISE_DTYPE_F32,
    F64 = RANKWISE_DTYPE_F64, I16 = RANKWISE_DTYPE_I16, U16 = RANKWISE_DTYPE_U16,
    F8E4M3 = RANKWISE_DTYPE_F8E4M3, F8E5M2 = RANKWISE_DTYPE_F8E5M2, Bool = RANKWISE_DTYPE_BOOL,
}
assert_codes! { ReduceOp:
    Sum = RANKWISE_REDUCTION_SUM, Prod = RANKWISE_REDUCTION_PROD, Min = RANKWISE_REDUCTION_MIN,
    Max = RANKWISE_REDUCTION_MAX, Avg = RANKWISE_REDUCTION_AVG,
    BitAnd = RANKWISE_REDUCTION_BIT_AND, BitOr = RANKWISE_REDUCTION_BIT_OR,
    BitXor = RANKWISE_REDUCTION_BIT_XOR, PreMulSum = RANKWISE_REDUCTION_PREMUL_SUM,
}
assert_codes! { OpKind:
    Transfers = RANKWISE_OP_TRANSFERS, Barrier = RANKWISE_OP_BARRIER,
    AllReduce = RANKWISE_OP_ALL_REDUCE, Reduce = RANKWISE_OP_REDUCE,
    Broadcast = RANKWISE_OP_BROADCAST,
    AllGather = RANKWISE_OP_ALL_GATHER, AllGatherUneven = RANKWISE_OP_ALL_GATHER_UNEVEN,
    ReduceScatter = RANKWISE_OP_REDUCE_SCATTER,
    ReduceScatterUneven = RANKWISE_OP_REDUCE_SCATTER_UNEVEN,
    AllToAll = RANKWISE_OP_ALL_TO_ALL, AllToAllUneven = RANKWISE_OP_ALL_TO_ALL_UNEVEN,
    Gather = RANKWISE_OP_GATHER, GatherUneven = RANKWISE_OP_GATHER_UNEVEN,
    Scatter = RANKWISE_OP_SCATTER, ScatterUneven = RANKWISE_OP_SCATTER_UNEVEN,
    Extension = RANKWISE_OP_EXTENSION, Native = RANKWISE_OP_NATIVE,
    Coalesced = RANKWISE_OP_COALESCED,
}
assert_codes! { ErrorKind:
    InvalidArgument = RANKWISE_ERROR_INVALID_ARGUMENT, InvalidConfig = RANKWISE_ERROR_INVALID_CONFIG,
    Unavailable = RANKWISE_ERROR_UNAVAILABLE, Unsupported = RANKWISE_ERROR_UNSUPPORTED,
    Timeout = RANKWISE_ERROR_TIMEOUT, Aborted = RANKWISE_ERROR_ABORTED,
    Mismatch = RANKWISE_ERROR_MISMATCH, PeerLost = RANKWISE_ERROR_PEER_LOST,
    Destroyed = RANKWISE_ERROR_DESTROYED, Store = RANKWISE_ERROR_STORE,
    Device = RANKWISE_ERROR_DEVICE, System = RANKWISE_ERROR_SYSTEM,
    Backend = RANKWISE_ERROR_BACKEND, Excluded = RANKWISE_ERROR_EXCLUDED,
    NotANumber = RANKWISE_ERROR_NOT_A_NUMBER, Panicked = RANKWISE_ERROR_PANICKED,
    Unreachable = RANKWISE_ERROR_UNREACHABLE,
}
