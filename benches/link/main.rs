//! One of two ranks that time the `mpi` backend and the bare MPI call in turns.
//!
//! `link-overhead BARE`, where `BARE` is `bare.c` as a shared library. `run` starts it.

#[path = "../median.rs"]
mod median;

use std::ffi::c_int;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rankwise::ReduceOp::{Max, Sum};
use rankwise::{Device, ProcessGroup, Result};

use crate::median::median;

const OPS: [&str; 5] = ["all_reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all"];
const SIZES: [(&str, usize); 6] = [
    ("64 KiB", 64 << 10),
    ("256 KiB", 256 << 10),
    ("1 MiB", 1 << 20),
    ("4 MiB", 4 << 20),
    ("16 MiB", 16 << 20),
    ("64 MiB", 64 << 20),
];
const TARGET: f64 = 1.3;
const ROUNDS: usize = 21;
const BATCH: Duration = Duration::from_millis(10);

type Bare = unsafe extern "C" fn(*mut f32, *mut f32, c_int) -> c_int;

fn main() -> Result<ExitCode> {
    let group = ProcessGroup::from_env(Device::host())?;
    assert_eq!(&*group.backend_info().name, "mpi");
    assert_eq!(group.size(), 2);
    let path = std::env::args_os().nth(1).expect("the path of the bare calls");
    // SAFETY: loading a library runs its constructors. `run` passes `bare.c`, which has none.
    let library = unsafe { libloading::Library::new(path) }.unwrap();

    let header = SIZES.map(|(name, _)| name).join(" | ");
    let mut table = format!("| {} | {header} |\n|---|", group.backend_info().version);
    table += &"--:|".repeat(SIZES.len());
    let mut is_met = true;
    for op in OPS {
        // SAFETY: every function in `bare.c` has this type, and `library` outlives the pointer.
        let bare = *unsafe { library.get::<Bare>(op) }.unwrap();
        table += &format!("\n| `{op}` |");
        for (_, bytes) in SIZES {
            let ratio = compare(&group, op, bare, bytes / 8)?;
            let mark = if ratio > TARGET { "**" } else { "" };
            table += &format!(" {mark}{ratio:.2}{mark} |");
            is_met &= ratio <= TARGET;
        }
    }
    if group.rank() == 0 {
        println!("{table}\n\nTarget {TARGET}: {}", if is_met { "met" } else { "MISSED" });
    }
    group.destroy()?;
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Rankwise,
    Bare,
}

/// Two buffers of two parts each, one part for each rank.
#[derive(Clone, PartialEq)]
struct Buffers {
    whole: Vec<f32>,
    other: Vec<f32>,
}

/// The median over the rounds of rankwise's time divided by the bare call's, with `part` floats for
/// each rank.
fn compare(group: &ProcessGroup, op: &str, bare: Bare, part: usize) -> Result<f64> {
    let call = |contender, buffers: &mut Buffers| {
        let Buffers { whole, other } = buffers;
        if contender == Contender::Bare {
            // SAFETY: the function needs MPI to be initialised, which the group has done, and
            // `2 * part` floats in each buffer, which `values` gives them.
            let status = unsafe { bare(whole.as_mut_ptr(), other.as_mut_ptr(), part as c_int) };
            assert_eq!(status, 0);
            return Ok(());
        }
        match op {
            "all_reduce" => group.all_reduce(whole, Sum),
            "reduce_scatter" => group.reduce_scatter(whole, &mut other[..part], Sum),
            "broadcast" => {
                // Each rank is the root once, so that calls cannot pipeline.
                group.broadcast(whole, 0)?;
                group.broadcast(whole, 1)
            }
            "all_gather" => group.all_gather(&other[..part], whole),
            _ => group.all_to_all(whole, other),
        }
    };
    let values = |salt| Vec::from_iter((0..2 * part).map(|at| (at % 251 + salt) as f32));
    let mut buffers = Buffers { whole: values(group.rank()), other: values(group.rank() + 2) };
    let mut expected = buffers.clone();
    call(Contender::Rankwise, &mut buffers)?;
    call(Contender::Bare, &mut expected)?;
    assert!(buffers == expected, "{op} differs from the bare call");
    drop(expected);

    // The slower rank's seconds for a batch of calls.
    let mut time = |contender, calls| -> Result<f64> {
        group.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            call(contender, &mut buffers)?;
        }
        let mut slowest = [start.elapsed().as_secs_f64()];
        group.all_reduce(&mut slowest, Max)?;
        Ok(slowest[0])
    };
    let calls = (BATCH.as_secs_f64() / time(Contender::Bare, 1)?).ceil() as usize;
    let mut ratios = Vec::new();
    for round in 0..ROUNDS {
        // The contenders alternate in going first.
        if round.is_multiple_of(2) {
            let ours = time(Contender::Rankwise, calls)?;
            ratios.push(ours / time(Contender::Bare, calls)?);
        } else {
            let theirs = time(Contender::Bare, calls)?;
            ratios.push(time(Contender::Rankwise, calls)? / theirs);
        }
    }
    Ok(median(ratios))
}
