//! Times one workload.
//!
//! A sample is a barrier and then a batch of back-to-back calls. Its value is the slowest rank's time
//! per call, and the result is the median sample. Every element is checked before and after the timing.

use std::time::Instant;

use rankwise::{DeviceBuffer, ProcessGroup, ReduceOp, Result};
use rankwise_conformance::workload::{Form, Trial, Workload};

use super::args::Args;

/// A batch grows until it takes this long, so that the barrier and the clock cost little beside it.
const MIN_SAMPLE_SECONDS: f64 = 500e-6;
const MAX_BATCH_CALLS: usize = 4096;
/// Sampling goes on for this long, within the following limits on the number of samples.
const SAMPLING_SECONDS: f64 = 0.15;
const MIN_SAMPLES: usize = 7;
const MAX_SAMPLES: usize = 2001;

#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pub form: Form,
    pub median_us: f64,
    /// The host's time to enqueue one call. It is only measured on a device, and not for started calls.
    pub enqueue_us: Option<f64>,
    /// The number of wrong elements, summed over all ranks.
    pub wrong: u64,
}

/// The times of one batch. Each is the maximum over the ranks, so all ranks decide alike when to stop.
struct Sample {
    /// The time until the last call had completed.
    complete_seconds: f64,
    /// The time until the last call had returned.
    enqueue_seconds: f64,
    /// The time from the start of sampling to the end of this sample.
    elapsed_seconds: f64,
}

struct Benchmark<'a> {
    group: &'a ProcessGroup,
    /// There are several only if the calls are coalesced.
    trials: Vec<Trial>,
    is_coalesced: bool,
    is_started: bool,
    /// The root that the results are checked with.
    first_root: usize,
    root: usize,
    rotates_root: bool,
}

pub fn measure(group: &ProcessGroup, workload: Workload, args: &Args) -> Result<Measurement> {
    let calls_per_launch = args.agg_iters;
    let mut benchmark = Benchmark {
        group,
        trials: (0..calls_per_launch).map(|_| workload.prepare(group)).collect::<Result<_>>()?,
        is_coalesced: args.is_coalesced(),
        is_started: args.started,
        first_root: workload.root,
        root: workload.root,
        rotates_root: args.rotates_root(),
    };
    let wrong_before = benchmark.count_wrong_elements()?;
    benchmark.trials.iter_mut().try_for_each(Trial::zero_output)?;
    benchmark.run_calls(args.warmup_iters)?;
    let batch = match args.iters {
        Some(calls) => calls,
        None => benchmark.choose_batch_size()?,
    };
    let samples = benchmark.collect_samples(batch)?;
    benchmark.trials.iter_mut().try_for_each(Trial::reset)?;
    let wrong_after = benchmark.count_wrong_elements()?;

    let median_us_per_call = |seconds_of: fn(&Sample) -> f64| {
        let mut seconds: Vec<_> = samples.iter().map(seconds_of).collect();
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2] / (batch * calls_per_launch) as f64 * 1e6
    };
    let is_on_device = !group.device().is_host();
    Ok(Measurement {
        form: workload.form,
        median_us: median_us_per_call(|sample| sample.complete_seconds),
        enqueue_us: (is_on_device && !args.started)
            .then(|| median_us_per_call(|sample| sample.enqueue_seconds)),
        wrong: wrong_before.max(wrong_after),
    })
}

impl Benchmark<'_> {
    /// Makes one call, and counts the wrong elements of all ranks.
    fn count_wrong_elements(&mut self) -> Result<u64> {
        self.launch(self.first_root)?;
        let mut on_this_rank = 0;
        for trial in &self.trials {
            let [wrong_outputs, changed_inputs] = trial.wrong(self.group)?;
            on_this_rank += wrong_outputs.len() + changed_inputs.len();
        }
        let [total] = self.all_reduce([on_this_rank as f64], ReduceOp::Sum)?;
        Ok(total as u64)
    }

    /// Only a plain call takes another `root` than the workload's.
    #[inline]
    fn launch(&mut self, root: usize) -> Result<()> {
        let Self { group, trials, .. } = self;
        match (self.is_coalesced, self.is_started) {
            (false, false) => trials[0].call_with_root(group, root)?,
            (false, true) => {
                let trial = trials.remove(0).start_and_wait(group)?;
                trials.push(trial);
            }
            (true, false) => Trial::call_coalesced(trials, group)?,
            (true, true) => {
                *trials = Trial::start_coalesced_and_wait(std::mem::take(trials), group)?
            }
        }
        Ok(())
    }

    fn run_calls(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            if self.rotates_root {
                // This loop is timed, so it avoids the division that `%` would cost.
                self.root = if self.root + 1 == self.group.size() { 0 } else { self.root + 1 };
            }
            self.launch(self.root)?;
        }
        Ok(())
    }

    fn sample(&mut self, batch: usize, sampling_start: Instant) -> Result<Sample> {
        self.group.barrier()?;
        let start = Instant::now();
        self.run_calls(batch)?;
        let enqueued = start.elapsed();
        self.group.synchronize()?;
        let times = [start.elapsed(), enqueued, sampling_start.elapsed()];
        let [complete_seconds, enqueue_seconds, elapsed_seconds] =
            self.all_reduce(times.map(|time| time.as_secs_f64()), ReduceOp::Max)?;
        Ok(Sample { complete_seconds, enqueue_seconds, elapsed_seconds })
    }

    fn collect_samples(&mut self, batch: usize) -> Result<Vec<Sample>> {
        let start = Instant::now();
        let mut samples = Vec::new();
        while samples.len() < MAX_SAMPLES {
            let sample = self.sample(batch, start)?;
            let is_time_up = sample.elapsed_seconds >= SAMPLING_SECONDS;
            samples.push(sample);
            if is_time_up && samples.len() >= MIN_SAMPLES {
                break;
            }
        }
        Ok(samples)
    }

    fn choose_batch_size(&mut self) -> Result<usize> {
        let start = Instant::now();
        let mut batch = 1;
        while batch < MAX_BATCH_CALLS {
            let first = self.sample(batch, start)?;
            if first.complete_seconds >= MIN_SAMPLE_SECONDS {
                // One sample may be slow only because a rank was descheduled, so it is confirmed.
                let second = self.sample(batch, start)?;
                if second.complete_seconds >= MIN_SAMPLE_SECONDS {
                    break;
                }
            }
            batch *= 2;
        }
        Ok(batch)
    }

    fn all_reduce<const N: usize>(&self, mut values: [f64; N], op: ReduceOp) -> Result<[f64; N]> {
        let mut buffer = DeviceBuffer::from_slice(self.group.device(), &values)?;
        self.group.all_reduce(&mut buffer, op)?;
        self.group.synchronize()?;
        values.copy_from_slice(&buffer.to_vec()?);
        Ok(values)
    }
}
