//! An inference server's side of a PyTorch job: it receives the weights of `trainer.py`.
//!
//! ```text
//! cargo build --release --example pytorch-server
//! rankwise run --ranks 2 -- examples/pytorch/either target/release/examples/pytorch-server
//! ```

use rankwise::{DType, Device, DeviceBuffer, Env, ProcessGroup, ReduceOp, Result};

const TRAINER: usize = 0;

fn main() -> Result<()> {
    serve(|line| println!("{line}"))
}

fn serve(mut print_line: impl FnMut(String)) -> Result<()> {
    let env = Env::read()?;
    let device = Device::cuda_for_rank()?;
    let group = ProcessGroup::builder(device.clone()).env(env).join_pytorch(true).build()?;

    // Each call has its match in the trainer, with the same type and length.
    let mut len = DeviceBuffer::zeroed(&device, DType::I64, 1)?;
    group.broadcast(&mut len, TRAINER)?;
    group.synchronize()?;
    let mut weights = DeviceBuffer::zeroed(&device, DType::F32, len.to_vec::<i64>()?[0] as usize)?;
    group.broadcast(&mut weights, TRAINER)?;
    print_line(report(&group, "weights", &weights)?);

    group.all_reduce(&mut weights, ReduceOp::Sum)?;
    print_line(report(&group, "sum", &weights)?);
    group.barrier()?;
    group.destroy()
}

/// The checksum is the sum of each value's bits times its position.
fn report(group: &ProcessGroup, what: &str, values: &DeviceBuffer) -> Result<String> {
    group.synchronize()?;
    let mut checksum = 0_u32;
    for (position, value) in (1..).zip(values.to_vec::<f32>()?) {
        checksum = checksum.wrapping_add(value.to_bits().wrapping_mul(position));
    }
    Ok(format!("rank {} (Rust): {what}={checksum:08x}", group.rank()))
}

#[test]
#[ignore = "needs a GPU, and a python3 with PyTorch"]
fn both_sides_have_the_same_checksums() {
    let folders = rankwise_tests::Ranks::sharing_a_gpu(&[2]).run(|| {
        let rank = Env::read().unwrap().rank();
        let mut lines = String::new();
        if rank == TRAINER {
            let mut python = std::process::Command::new("python3");
            python.args(["-c", include_str!("trainer.py")]).stderr(std::process::Stdio::inherit());
            let output = python.output().unwrap();
            assert!(output.status.success());
            lines = String::from_utf8(output.stdout).unwrap();
        } else {
            serve(|line| lines += &(line + "\n")).unwrap();
        }
        eprint!("{lines}");
        std::fs::write(rankwise_tests::job_folder().unwrap().join(rank.to_string()), lines)
            .unwrap();
    });
    for folder in folders {
        let [python, rust] = ["0", "1"].map(|rank| {
            let lines = std::fs::read_to_string(folder.path().join(rank)).unwrap();
            Vec::from_iter(
                lines.lines().filter_map(|line| Some(line.split_once("): ")?.1.to_owned())),
            )
        });
        assert!(python == rust && rust.len() == 2, "{python:?} and {rust:?}");
    }
}
