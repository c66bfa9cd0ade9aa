//! Element types and reductions.

use std::fmt;
use std::str::FromStr;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::{Error, ErrorKind, Result};

/// A number type that collectives can carry. Any bits are a valid value of it.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The run-time value that stands for this type.
    const DTYPE: DType;
}

/// An [`Element`] or `bool`, which is no `Element` because only two bytes are valid values of it.
pub trait Scalar: bytemuck::NoUninit + bytemuck::Zeroable + Send + Sync + sealed::Sealed {
    /// The run-time value that stands for this type.
    const SCALAR_TYPE: DType;
}

impl<T: Element> Scalar for T {
    const SCALAR_TYPE: DType = T::DTYPE;
}

impl sealed::Sealed for bool {}
impl Scalar for bool {
    const SCALAR_TYPE: DType = DType::Bool;
}

mod sealed {
    pub trait Sealed {}
}

/// Defines [`DType`] from each type's variant, Rust type and names. The order gives the plugin ABI's
/// numbers.
macro_rules! dtypes {
    ($($variant:ident $ty:ident [$($name:literal),*]),* $(,)?) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant,)*
        }

        impl DType {
            /// Every element type. A later release may have more.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Bytes per element, which is also the alignment.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$ty>(),)* }
            }

            /// The names that parse as this type. The first is the one displayed; the others are
            /// NCCL's and PyTorch's.
            fn names(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[$($name),*],)* }
            }
        }
    };
}

dtypes! {
    I8 i8 ["i8", "int8", "char"],
    U8 u8 ["u8", "uint8"],
    I32 i32 ["i32", "int32", "int"],
    U32 u32 ["u32", "uint32"],
    I64 i64 ["i64", "int64"],
    U64 u64 ["u64", "uint64", "usize"],
    F16 f16 ["f16", "half", "float16", "fp16"],
    BF16 bf16 ["bf16", "bfloat16"],
    F32 f32 ["f32", "float", "float32", "fp32"],
    F64 f64 ["f64", "double", "float64", "fp64"],
    I16 i16 ["i16", "int16", "short"],
    U16 u16 ["u16", "uint16"],
    F8E4M3 F8E4M3 ["f8e4m3", "e4m3", "fp8_e4m3", "float8_e4m3fn"],
    F8E5M2 F8E5M2 ["f8e5m2", "e5m2", "fp8_e5m2", "float8_e5m2"],
    Bool bool ["bool"],
}

macro_rules! elements {
    ($($ty:ident: $variant:ident),*) => {$(
        impl sealed::Sealed for $ty {}
        impl Element for $ty {
            const DTYPE: DType = DType::$variant;
        }
    )*};
}

elements!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64);
elements!(F8E4M3: F8E4M3, F8E5M2: F8E5M2, f16: F16, bf16: BF16, f32: F32, f64: F64);
#[cfg(target_pointer_width = "64")]
elements!(usize: U64);
#[cfg(target_pointer_width = "32")]
elements!(usize: U32);

impl DType {
    /// The ten types that every operation has if it is listed in
    /// [`with_ops`](crate::BackendInfo::with_ops). Unlike [`ALL`](Self::ALL), this never grows.
    pub const BASIC: &[Self] = Self::ALL.split_at(Self::F64 as usize + 1).0;

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2 | Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

/// How the ranks' elements are combined. Integers wrap.
///
/// On `bool`, `Sum` and `Max` are the logical or, and `Prod` and `Min` the logical and.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The smallest.
    Min,
    /// The largest.
    Max,
    /// The mean; floating-point types only.
    Avg,
    /// The bitwise and; integers and `bool` only.
    BitAnd,
    /// The bitwise or; integers and `bool` only.
    BitOr,
    /// The bitwise exclusive or; integers and `bool` only.
    BitXor,
    /// The sum, after each rank has multiplied its input by a factor of its own; floating-point types
    /// only. The factor is that of the group's `with_premul_factor`, and is first rounded to the type.
    #[doc(alias = "ncclRedOpCreatePreMulSum")]
    PreMulSum,
}

impl ReduceOp {
    /// Every reduction. A later release may have more.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Prod,
        Self::Min,
        Self::Max,
        Self::Avg,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
        Self::PreMulSum,
    ];

    /// The five reductions that every operation has if it is listed in
    /// [`with_ops`](crate::BackendInfo::with_ops). Unlike [`ALL`](Self::ALL), this never grows.
    pub const BASIC: &[Self] = Self::ALL.split_at(Self::Avg as usize + 1).0;

    /// Whether this reduction is defined on `dtype`.
    #[inline]
    pub const fn supports(self, dtype: DType) -> bool {
        match self {
            Self::Sum | Self::Prod | Self::Min | Self::Max => true,
            Self::Avg | Self::PreMulSum => dtype.is_float(),
            Self::BitAnd | Self::BitOr | Self::BitXor => !dtype.is_float(),
        }
    }

    /// The reduction of the bytes 0 and 1 that does what this one does on `bool`.
    pub(crate) fn on_bool_bytes(self) -> Self {
        match self {
            Self::Sum | Self::BitOr => Self::Max,
            Self::Prod | Self::BitAnd => Self::Min,
            other => other,
        }
    }

    /// The names that parse as this reduction. The first is the one displayed.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Sum => &["sum"],
            Self::Prod => &["prod", "product"],
            Self::Min => &["min"],
            Self::Max => &["max"],
            Self::Avg => &["avg", "mean"],
            Self::BitAnd => &["band", "and", "bitand"],
            Self::BitOr => &["bor", "or", "bitor"],
            Self::BitXor => &["bxor", "xor", "bitxor"],
            Self::PreMulSum => &["premul_sum", "premulsum", "mulsum"],
        }
    }
}

/// Implements `Display` and `FromStr` from a type's `ALL` and `names`. `$what` is for error messages.
macro_rules! display_and_parse {
    ($ty:ty, $what:literal) => {
        impl fmt::Display for $ty {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.names()[0])
            }
        }

        impl FromStr for $ty {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let wanted = text.trim().to_ascii_lowercase();
                for &item in Self::ALL {
                    if item.names().contains(&wanted.as_str()) {
                        return Ok(item);
                    }
                }
                let known: Vec<_> = Self::ALL.iter().map(|item| item.names()[0]).collect();
                let message = format!("unknown {} {text:?}; use {}", $what, known.join(", "));
                Err(Error::new(ErrorKind::InvalidArgument, message))
            }
        }
    };
}

display_and_parse!(DType, "element type");
display_and_parse!(ReduceOp, "reduction");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_as_people_type_them() {
        assert_eq!(" Float ".parse(), Ok(DType::F32));
        assert_eq!("bfloat16".parse(), Ok(DType::BF16));
        assert_eq!("SUM".parse(), Ok(ReduceOp::Sum));
        assert!("f8".parse::<DType>().unwrap_err().message().contains("f16, bf16"));
    }
}
