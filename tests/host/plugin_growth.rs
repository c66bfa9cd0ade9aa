//! The additions to the ABI and to `Op`, against code that knows none of them and against the C header.

use std::ffi::{CString, c_char};

use rankwise::{DType, OpKind, ReduceOp};
use rankwise_backend::reduce::Reducer;
use rankwise_backend::{Op, open_library};
use rankwise_tests::{compile_library, plugin};

/// The header as it was first released.
const FIRST_HEADER: &str =
    include_str!("../../crates/rankwise-cli/tests/compat-v1/rankwise_plugin.h");

#[test]
fn a_new_plugin_reads_no_more_than_an_old_host_has() {
    let folder = tempfile::tempdir().unwrap();
    let source = format!("{FIRST_HEADER}\n{}", include_str!("old_host.c"));
    let path = compile_library(folder.path(), "old_host.so", &source, &[]);
    let plugin = CString::new(plugin("faulty")).unwrap();
    // SAFETY: `old_host.c` has no initialisers, and defines this function with this type.
    let sum = unsafe {
        let host = open_library(&path).unwrap();
        host.get::<unsafe extern "C" fn(*const c_char) -> i32>("all_reduce_seven").unwrap()(
            plugin.as_ptr(),
        )
    };
    assert_eq!(sum, 7);
}

#[test]
fn the_header_knows_the_size_of_every_type() {
    let folder = tempfile::tempdir().unwrap();
    let source = "#include \"rankwise_plugin.h\"\nsize_t size(uint32_t code) { return rankwise_dtype_size(code); }";
    let path = compile_library(folder.path(), "sizes.so", source, &[]);
    // SAFETY: that source has no initialisers, and defines this function with this type.
    let size = unsafe {
        *open_library(&path).unwrap().get::<extern "C" fn(u32) -> usize>("size").unwrap()
    };
    for &dtype in DType::ALL {
        assert_eq!(size(dtype as u32), dtype.size(), "{dtype}");
    }
    assert_eq!(size(DType::ALL.len() as u32), 0);
}

/// A backend of the first release may have written this, which needs `Op` to be unwind safe.
#[test]
fn an_operation_can_be_used_within_catch_unwind() {
    let op = Op::Barrier;
    assert_eq!(std::panic::catch_unwind(|| op.kind()).ok(), Some(OpKind::Barrier));
}

#[test]
fn every_defined_reduction_has_a_reducer() {
    for &dtype in DType::ALL {
        for &op in ReduceOp::ALL {
            assert_eq!(Reducer::new(dtype, op).is_ok(), op.supports(dtype), "{op} of {dtype}");
        }
    }
}
