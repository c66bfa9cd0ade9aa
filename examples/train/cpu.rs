//! The model in host memory.

use crate::Result;
use crate::model::*;

pub struct Cpu {
    weights: Vec<f32>,
    gradient: Vec<f32>,
    momentum: Vec<f32>,
    variance: Vec<f32>,
}

struct Activations {
    hidden: [f32; HIDDEN],
    /// The probability of each next byte.
    probabilities: [f32; BYTES],
}

impl Cpu {
    pub fn new(weights: Vec<f32>) -> Self {
        let zeros = || vec![0.0; WEIGHTS];
        Self { weights, gradient: zeros(), momentum: zeros(), variance: zeros() }
    }

    fn forward(&self, window: &Window) -> Activations {
        let mut hidden = [0.0; HIDDEN];
        for start in embeddings(window) {
            add_scaled(&mut hidden, &self.weights[start..], 1.0);
        }
        let hidden = hidden.map(|x| x.max(0.0));
        let scores: [f32; BYTES] =
            std::array::from_fn(|byte| dot(&hidden, &self.weights[row(byte)..]));
        let highest = scores.into_iter().fold(f32::MIN, f32::max);
        // The floor keeps subnormal numbers, which are slow, out of the gradient.
        let odds = scores.map(|score| (score - highest).max(-40.0).exp());
        let total: f32 = odds.iter().sum();
        Activations { hidden, probabilities: odds.map(|odds| odds / total) }
    }
}

impl Replica for Cpu {
    fn backward(&mut self, windows: &[Window], scale: f32) -> Result<()> {
        self.gradient.fill(0.0);
        for window in windows {
            // The loss's gradient by the scores is the probabilities, less one at the true byte.
            let Activations { hidden, probabilities: mut errors } = self.forward(window);
            errors[usize::from(window[CONTEXT])] -= 1.0;
            let mut hidden_gradient = [0.0; HIDDEN];
            for (byte, error) in errors.into_iter().enumerate() {
                add_scaled(&mut self.gradient[row(byte)..], &hidden, error * scale);
                add_scaled(&mut hidden_gradient, &self.weights[row(byte)..], error * scale);
            }
            let hidden_gradient: [f32; HIDDEN] =
                std::array::from_fn(
                    |unit| if hidden[unit] > 0.0 { hidden_gradient[unit] } else { 0.0 },
                );
            for start in embeddings(window) {
                add_scaled(&mut self.gradient[start..], &hidden_gradient, 1.0);
            }
        }
        Ok(())
    }

    fn gradient(&mut self, parameter: usize) -> impl rankwise::BufferMut {
        &mut self.gradient[range_of(parameter)]
    }

    fn update(&mut self, rate: f32) -> Result<()> {
        let moments = self.momentum.iter_mut().zip(&mut self.variance);
        for ((weight, gradient), (momentum, variance)) in
            self.weights.iter_mut().zip(&self.gradient).zip(moments)
        {
            *momentum = MOMENTUM_DECAY * *momentum + (1.0 - MOMENTUM_DECAY) * gradient;
            *variance = VARIANCE_DECAY * *variance + (1.0 - VARIANCE_DECAY) * gradient * gradient;
            *weight -= rate * *momentum / (variance.sqrt() + EPSILON);
        }
        Ok(())
    }

    fn loss(&mut self, windows: &[Window]) -> Result<f64> {
        let probability =
            |window: &Window| self.forward(window).probabilities[usize::from(window[CONTEXT])];
        Ok(windows.iter().map(|window| -f64::from(probability(window)).ln()).sum())
    }

    fn weights(&self) -> Result<Vec<f32>> {
        Ok(self.weights.clone())
    }
}

/// Where the embedding of each byte of the window's context starts among the weights.
fn embeddings(window: &Window) -> impl Iterator<Item = usize> {
    (0..CONTEXT).map(|position| (position * BYTES + usize::from(window[position])) * HIDDEN)
}

/// Where the output layer's row for `byte` starts among the weights.
fn row(byte: usize) -> usize {
    OUTPUT + byte * HIDDEN
}

fn add_scaled(to: &mut [f32], from: &[f32], scale: f32) {
    to[..HIDDEN].iter_mut().zip(&from[..HIDDEN]).for_each(|(to, from)| *to += scale * from);
}

/// A dot product with several partial sums, which the compiler can keep in vector registers.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a[..HIDDEN].chunks_exact(8).zip(b[..HIDDEN].chunks_exact(8)) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum()
}
