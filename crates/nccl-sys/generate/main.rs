//! Prints the bindings for the `nccl.h` that is named on the command line.

use std::error::Error;

/// A regular expression for the functions to bind. Add a function here before using it.
const FUNCTIONS: &str = "nccl(Get(Version|UniqueId|ErrorString|LastError)\
    |Comm(InitRank|InitRankConfig|Finalize|Destroy|Abort|Revoke|Split|Shrink|GetAsyncError)\
    |Reduce|Broadcast|AllReduce|ReduceScatter|AllGather|AlltoAll|Gather|Scatter\
    |Mem(Alloc|Free)|Comm(Register|Deregister|WindowRegister|WindowDeregister)\
    |RedOp(CreatePreMulSum|Destroy)|Send|Recv|GroupStart|GroupEnd)";

fn main() -> Result<(), Box<dyn Error>> {
    let header = std::env::args().nth(1).ok_or("usage: generate-nccl-bindings path/to/nccl.h")?;
    let bindings = bindgen::builder()
        .header(header)
        .clang_arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/generate/include"))
        .allowlist_function(FUNCTIONS)
        .allowlist_var("NCCL_(VERSION_CODE|SPLIT_NOCOLOR|API_MAGIC|SHRINK_.*|WIN_COLL_SYMMETRIC)")
        .dynamic_library_name("Nccl")
        // A newer library may return values that this header lacks, which a Rust enum forbids.
        .newtype_enum(".*")
        .generate_comments(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .generate()?;
    print!("{bindings}");
    Ok(())
}
