//! Training that goes on when it loses a rank. It fits a linear model, data-parallel.
//!
//! ```text
//! cargo build --example elastic
//! rankwise run --ranks 4 --keep-going -- target/debug/examples/elastic --kill 0@100 --kill 2@200
//! ```

use clap::Parser;
use rankwise::{Device, ErrorKind, ProcessGroup, ReduceOp, Result};
use rustix::process::{Signal, getpid, kill_process};

const FEATURES: usize = 16;
const STEPS: u64 = 300;
/// The same at any number of ranks, so that losing a rank does not change what is learned.
const GLOBAL_BATCH: usize = 64;
const LEARNING_RATE: f64 = 0.02;

/// Fits a linear model, and survives the loss of ranks.
#[derive(Parser)]
struct Args {
    /// Have that rank kill itself at that step
    #[arg(long, value_name = "RANK@STEP", value_parser = parse_kill)]
    kill: Vec<Kill>,
}

/// A planned death, which stands in for a real failure.
#[derive(Clone, PartialEq)]
struct Kill {
    /// The rank in the original job, which a shrink does not change.
    rank: usize,
    step: u64,
}

fn parse_kill(text: &str) -> Result<Kill, &'static str> {
    const USAGE: &str = "expected RANK@STEP, such as 0@100";
    let (rank, step) = text.split_once('@').ok_or(USAGE)?;
    let rank = rank.trim().parse().map_err(|_| USAGE)?;
    let step = step.trim().parse().map_err(|_| USAGE)?;
    Ok(Kill { rank, step })
}

#[derive(Default)]
struct Model {
    step: u64,
    weights: [f64; FEATURES],
}

fn main() -> Result<()> {
    let mut model = Model::default();
    let group = train(&mut model, &Args::parse().kill)?;
    if group.rank() == 0 {
        println!("finished on ranks {:?}\nloss={:.6}", group.members(), model.loss());
    }
    group.destroy()
}

/// Trains to the end, and shrinks the group after each lost rank. Returns the group that finished.
fn train(model: &mut Model, kills: &[Kill]) -> Result<ProcessGroup> {
    let mut group = ProcessGroup::from_env(Device::host())?;
    loop {
        match resume(&group, model, kills) {
            Ok(()) => return Ok(group),
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                group = group.shrink()?;
                if group.rank() == 0 {
                    eprintln!("{error}\ngoing on with ranks {:?}", group.members());
                }
            }
            Err(error) => return Err(error),
        }
    }
}

/// Brings all ranks to the same model, and trains on until the last step or the next failure.
fn resume(group: &ProcessGroup, model: &mut Model, kills: &[Kill]) -> Result<()> {
    // The step that failed may have completed on some ranks, so all take the newest model.
    let mut steps = vec![0; group.size()];
    group.all_gather(&[model.step], &mut steps)?;
    let newest = (0..group.size()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
    let mut weights = model.weights;
    group.broadcast(&mut weights, newest)?;
    *model = Model { step: steps[newest], weights };

    while model.step < STEPS {
        if kills.contains(&Kill { rank: group.members()[group.rank()], step: model.step }) {
            let _ = kill_process(getpid(), Signal::KILL);
        }
        let mut gradient = model.gradient((group.rank()..GLOBAL_BATCH).step_by(group.size()));
        group.all_reduce(&mut gradient, ReduceOp::Sum)?;
        for (weight, slope) in model.weights.iter_mut().zip(gradient) {
            *weight -= LEARNING_RATE * slope;
        }
        model.step += 1;
    }
    Ok(())
}

impl Model {
    /// The inputs of one sample of this step's batch. Every rank computes the same ones.
    fn inputs(&self, sample: usize) -> [f64; FEATURES] {
        let seed = (self.step as usize * GLOBAL_BATCH + sample) as f64;
        std::array::from_fn(|index| (seed * (index as f64 + 2.0).sqrt()).sin())
    }

    /// The prediction minus the target. The true weights are 0, 1, 2 and so on.
    fn residual(&self, inputs: &[f64; FEATURES]) -> f64 {
        let mut residual = 0.0;
        for (index, input) in inputs.iter().enumerate() {
            residual += (self.weights[index] - index as f64) * input;
        }
        residual
    }

    /// What these samples add to the gradient of the loss.
    fn gradient(&self, samples: impl Iterator<Item = usize>) -> [f64; FEATURES] {
        let mut gradient = [0.0; FEATURES];
        for sample in samples {
            let inputs = self.inputs(sample);
            let residual = self.residual(&inputs);
            for (slope, input) in gradient.iter_mut().zip(inputs) {
                *slope += 2.0 * residual * input / GLOBAL_BATCH as f64;
            }
        }
        gradient
    }

    /// The mean squared error over this step's whole batch.
    fn loss(&self) -> f64 {
        let mut total = 0.0;
        for sample in 0..GLOBAL_BATCH {
            total += self.residual(&self.inputs(sample)).powi(2);
        }
        total / GLOBAL_BATCH as f64
    }
}

#[test]
fn it_loses_two_ranks_and_learns_the_same_model_as_a_single_rank() {
    rankwise_tests::Ranks::processes(&[4]).losing(&[0, 2]).run(|| {
        let kills = [Kill { rank: 0, step: 100 }, Kill { rank: 2, step: 200 }];
        let mut model = Model::default();
        let group = train(&mut model, &kills).unwrap();
        let mut alone = Model::default();
        resume(&ProcessGroup::builder(Device::host()).build().unwrap(), &mut alone, &[]).unwrap();
        assert_eq!(group.members(), [1, 3]);
        assert!((model.loss() - alone.loss()).abs() < 1e-9);
        assert!(model.loss() < Model::default().loss() / 1e4);
    });
}
