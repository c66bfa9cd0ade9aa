//! Four ranks as threads, one of which makes a wrong call. Every rank gets the error that this prints.

use rankwise::{Device, ProcessGroup, ReduceOp, Result};

fn train(group: ProcessGroup) -> Result<()> {
    let mut gradients = vec![0.0_f32; 1024];
    for step in 1..=100 {
        if group.rank() == 2 && step == 42 {
            group.broadcast(&mut [0.0_f32; 16], 0)?;
        }
        group.all_reduce(&mut gradients, ReduceOp::Sum)?;
    }
    group.destroy()
}

fn main() -> Result<()> {
    rankwise::local(4, |_| Ok(Device::host()), train).map(drop)
}

#[test]
fn the_manual_shows_what_it_prints() {
    let printed = format!("Error: {:?}\n", rankwise_tests::within_deadline(main).unwrap_err());
    for page in [include_str!("../README.md"), include_str!("../docs/failures.md")] {
        assert!(page.contains(&printed), "{printed}");
    }
}
