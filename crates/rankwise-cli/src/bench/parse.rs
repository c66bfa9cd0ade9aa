//! Parsers for the values of `bench`'s flags. They accept the spellings of nccl-tests too.

use std::str::FromStr;

use rankwise::{Error, Result};
use rankwise_conformance::workload::Operation;

use crate::job::parse_positive;

/// The value of a flag that also takes `all`.
#[derive(Clone, Copy, Debug)]
pub enum OneOrAll<T> {
    One(T),
    All,
}

impl<T> OneOrAll<T> {
    pub fn select<'a>(&'a self, all: &'a [T]) -> &'a [T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::All => all,
        }
    }
}

/// Ignores case, separators and a `_perf` suffix, so `All-Reduce` and `alltoall_perf` work too.
pub fn parse_operation(text: &str) -> Result<Operation, String> {
    let normalize = |name: &str| name.to_ascii_lowercase().replace(['_', '-', ' '], "");
    let wanted = normalize(text);
    for &operation in Operation::ALL {
        if normalize(operation.name()) == wanted.trim_end_matches("perf") {
            return Ok(operation);
        }
    }
    let names: Vec<_> = Operation::ALL.iter().map(|operation| operation.name()).collect();
    Err(format!("expected one of {}", names.join(", ")))
}

pub fn parse_gpu_count(text: &str) -> Result<usize, &'static str> {
    match parse_positive(text) {
        Ok(1) => Ok(1),
        _ => Err("each rank has one GPU; use --ranks for more"),
    }
}

pub fn parse_one_or_all<T: FromStr<Err = Error>>(text: &str) -> Result<OneOrAll<T>> {
    if text.trim().eq_ignore_ascii_case("all") {
        Ok(OneOrAll::All)
    } else {
        text.parse().map(OneOrAll::One)
    }
}

/// As in nccl-tests, K, M and G are powers of 1024 however they are spelled.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a size up to 1T, such as 4096, 64K or 1.5MiB";
    let lower = text.trim().to_ascii_lowercase();
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let shift = match &lower[number.len()..] {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(EXPECTED),
    };
    let count: f64 = number.trim().parse().map_err(|_| EXPECTED)?;
    let bytes = count * 2_f64.powi(shift);
    if !(0.0..=2_f64.powi(40)).contains(&bytes) {
        return Err(EXPECTED);
    }
    Ok(bytes.round() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for text in ["64M", "64m", "64MiB", " 64 MB ", "65536K", "0.0625G", "67108864"] {
            assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
        }
        for text in ["", "M", "-1", "64X", "1,024", "nan", "1e30"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn operations_have_their_other_spellings() {
        for text in ["all_to_all", "alltoall_perf", " All-To-All "] {
            assert_eq!(parse_operation(text), Ok(Operation::AllToAll));
        }
    }
}
