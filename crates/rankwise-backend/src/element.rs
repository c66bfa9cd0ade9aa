//! Element types and reductions.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::{Error, ErrorKind, Result};

/// A Rust type that collectives can carry: one for each [`DType`].
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The run-time value that stands for this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

/// Defines [`DType`] and implements [`Element`], from each type's variant, Rust type and other names.
macro_rules! elements {
    ($($variant:ident $ty:ident [$($alias:literal),*]),* $(,)?) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Bytes per element, which is also the alignment.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$ty>(),)* }
            }

            /// The names that parse as this type. Rust's comes first and is the one displayed; the
            /// others are NCCL's and PyTorch's.
            fn names(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[stringify!($ty), $($alias),*],)* }
            }
        }

        $(
            impl sealed::Sealed for $ty {}
            impl Element for $ty {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

elements! {
    I8 i8 ["int8", "char"],
    U8 u8 ["uint8"],
    I32 i32 ["int32", "int"],
    U32 u32 ["uint32"],
    I64 i64 ["int64"],
    U64 u64 ["uint64"],
    F16 f16 ["half", "float16", "fp16"],
    BF16 bf16 ["bfloat16"],
    F32 f32 ["float", "float32", "fp32"],
    F64 f64 ["double", "float64", "fp64"],
}

impl DType {
    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

/// How the ranks' elements are combined. Integers wrap.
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
}

impl ReduceOp {
    /// Every reduction.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Min, Self::Max, Self::Avg];

    /// Whether this reduction is defined on `dtype`.
    #[inline]
    pub const fn supports(self, dtype: DType) -> bool {
        !matches!(self, Self::Avg) || dtype.is_float()
    }

    /// The names that parse as this reduction. The first is the one displayed.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Sum => &["sum"],
            Self::Prod => &["prod", "product"],
            Self::Min => &["min"],
            Self::Max => &["max"],
            Self::Avg => &["avg", "mean"],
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
