//! Training that goes on when it loses a rank, and takes that rank back. It fits a linear model,
//! data-parallel.
//!
//! ```text
//! cargo build --example elastic
//! rankwise run --ranks 4 --respawn 2 -- target/debug/examples/elastic --kill 0@100 --kill 2@200
//! ```
//!
//! With `--keep-going` in place of `--respawn`, it finishes on the ranks that are left.

use std::time::Duration;

use clap::Parser;
use rankwise::{Device, Error, ErrorKind, ProcessGroup, ReduceOp, Result};
use rustix::process::{Signal, getpid, kill_process};

const FEATURES: usize = 16;
const STEPS: u64 = 300;
/// The same at any number of ranks, so that losing a rank does not change what is learned.
const GLOBAL_BATCH: usize = 64;
const LEARNING_RATE: f64 = 0.02;
/// It stands in for the time that a real model computes.
const STEP_TIME: Duration = Duration::from_millis(5);

/// Fits a linear model, and survives the loss of ranks.
#[derive(Default, Parser)]
struct Args {
    /// Have that rank kill itself at that step
    #[arg(long, value_name = "RANK@STEP", value_parser = parse_kill)]
    kill: Vec<Kill>,
    /// After the last step, wait until the group has this many ranks
    #[arg(long, value_name = "N", default_value_t = 1)]
    finish_with: usize,
}

/// A planned death, which stands in for a real failure.
#[derive(Clone, PartialEq)]
struct Kill {
    /// The rank in the job, which neither a shrink nor a grow changes.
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
    let group = train(&mut model, Args::parse())?;
    let is_equal = is_equal_on_all_ranks(&group, &model)?;
    if group.rank() == 0 {
        let weights = if is_equal { "equal" } else { "different" };
        println!("finished on ranks {:?}, with {weights} weights", group.members());
        println!("loss={:.6}", model.loss());
    }
    group.destroy()
}

/// Trains to the end, while the group shrinks and grows. Returns the group that finished.
fn train(model: &mut Model, mut args: Args) -> Result<ProcessGroup> {
    // In a process that was started again, this waits until the other ranks call `grow`.
    let mut group = ProcessGroup::from_env(Device::host())?;
    if std::env::var_os("RANKWISE_NEWCOMER").is_some() {
        args.kill.clear();
    }
    loop {
        match resume(&group, model, &args) {
            Ok(None) => return Ok(group),
            Ok(Some(larger)) => group = larger,
            Err(error) if is_rank_gone(&error) => {
                group = group.shrink()?;
                if group.rank() == 0 {
                    eprintln!("{error}");
                }
            }
            Err(error) => return Err(error),
        }
        if group.rank() == 0 {
            eprintln!("step {}: going on with ranks {:?}", model.step, group.members());
        }
    }
}

/// Whether a rank has died, frozen or been cut off. With several suspects of a cut, a shrink would keep all.
fn is_rank_gone(error: &Error) -> bool {
    error.kind() == ErrorKind::PeerLost
        || (error.kind() == ErrorKind::Unreachable && error.ranks().len() == 1)
}

/// Brings all ranks to the same model, and trains on until the last step or the next failure. It also stops
/// when the group has grown, and then returns the larger one.
fn resume(group: &ProcessGroup, model: &mut Model, args: &Args) -> Result<Option<ProcessGroup>> {
    // A newcomer has no model yet, and a step that failed may have completed on some ranks. So all take
    // the newest.
    let mut steps = vec![0; group.size()];
    group.all_gather(&[model.step], &mut steps)?;
    let newest = (0..group.size()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
    let mut weights = model.weights;
    group.broadcast(&mut weights, newest)?;
    *model = Model { step: steps[newest], weights };

    while model.step < STEPS || group.size() < args.finish_with {
        if let Some(larger) = group.grow()? {
            return Ok(Some(larger));
        }
        std::thread::sleep(STEP_TIME);
        if args.kill.contains(&Kill { rank: group.members()[group.rank()], step: model.step }) {
            let _ = kill_process(getpid(), Signal::KILL);
        }
        if model.step < STEPS {
            step(group, model)?;
        }
    }
    Ok(None)
}

fn step(group: &ProcessGroup, model: &mut Model) -> Result<()> {
    let mut gradient = model.gradient((group.rank()..GLOBAL_BATCH).step_by(group.size()));
    group.all_reduce(&mut gradient, ReduceOp::Sum)?;
    for (weight, slope) in model.weights.iter_mut().zip(gradient) {
        *weight -= LEARNING_RATE * slope;
    }
    model.step += 1;
    Ok(())
}

fn is_equal_on_all_ranks(group: &ProcessGroup, model: &Model) -> Result<bool> {
    let mut all = vec![0.0; FEATURES * group.size()];
    group.all_gather(&model.weights, &mut all)?;
    Ok(all.chunks(FEATURES).all(|weights| weights == model.weights))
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

#[cfg(test)]
mod tests {
    use rankwise_tests::Ranks;

    use super::*;

    /// Trains through two kills, and returns the job ranks that finished.
    fn train_and_compare_with_a_single_rank(finish_with: usize) -> Vec<usize> {
        let kill = vec![Kill { rank: 0, step: 100 }, Kill { rank: 2, step: 200 }];
        let mut model = Model::default();
        let group = train(&mut model, Args { kill, finish_with }).unwrap();
        assert!(is_equal_on_all_ranks(&group, &model).unwrap());

        let mut alone = Model::default();
        let solo = ProcessGroup::builder(Device::host()).build().unwrap();
        resume(&solo, &mut alone, &Args::default()).unwrap();
        assert!((model.loss() - alone.loss()).abs() < 1e-9);
        assert!(model.loss() < Model::default().loss() / 1e4);
        let mut finished = group.members().to_vec();
        finished.sort_unstable();
        finished
    }

    #[test]
    fn it_loses_two_ranks_and_learns_the_same_model_as_a_single_rank() {
        Ranks::processes(&[4]).losing(&[0, 2]).run(|| {
            assert_eq!(train_and_compare_with_a_single_rank(1), [1, 3]);
        });
    }

    #[test]
    fn it_takes_both_back_and_hands_them_the_weights() {
        Ranks::processes(&[4]).respawning(2).run(|| {
            assert_eq!(train_and_compare_with_a_single_rank(4), [0, 1, 2, 3]);
        });
    }
}
