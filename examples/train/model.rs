//! The model: each of the last few bytes picks an embedding, their sum goes through a ReLU, and a
//! linear layer scores the next byte. It is trained with Adam.
//!
//! `kernels.cu` repeats these constants.

use rankwise::BufferMut;

use crate::Result;

pub const BYTES: usize = 256;
pub const CONTEXT: usize = 4;
pub const HIDDEN: usize = 64;
/// The weights are `[CONTEXT][BYTES][HIDDEN]` embeddings, and from here a `[BYTES][HIDDEN]` output.
pub const OUTPUT: usize = CONTEXT * BYTES * HIDDEN;
pub const WEIGHTS: usize = OUTPUT + BYTES * HIDDEN;

/// The parameters: an embedding for each position in the context, and the output.
pub const SHAPES: [[usize; 2]; CONTEXT + 1] = [[BYTES, HIDDEN]; CONTEXT + 1];

pub const MOMENTUM_DECAY: f32 = 0.9;
pub const VARIANCE_DECAY: f32 = 0.99;
/// Large enough that rounding noise in a tiny gradient does not become a full step.
pub const EPSILON: f32 = 1e-5;

/// The context, and then the byte to predict.
pub type Window = [u8; CONTEXT + 1];

/// One rank's copy of the model, wherever it lives.
pub trait Replica {
    /// Sets the gradient to that of `scale` times the summed loss of `windows`.
    fn backward(&mut self, windows: &[Window], scale: f32) -> Result<()>;

    /// The gradient of one of the [`SHAPES`].
    fn gradient(&mut self, parameter: usize) -> impl BufferMut;

    /// Takes one Adam step along the gradient.
    fn update(&mut self, rate: f32) -> Result<()>;

    /// The summed loss of `windows`, in nats.
    fn loss(&mut self, windows: &[Window]) -> Result<f64>;

    fn weights(&self) -> Result<Vec<f32>>;
}

/// Where a parameter is among the weights.
pub fn range_of(parameter: usize) -> std::ops::Range<usize> {
    parameter * BYTES * HIDDEN..(parameter + 1) * BYTES * HIDDEN
}

/// The window that ends at `position`; the text is preceded by newlines.
pub fn window(text: &[u8], position: usize) -> Window {
    std::array::from_fn(|index| {
        (position + index).checked_sub(CONTEXT).map_or(b'\n', |at| text[at])
    })
}

/// The `index`th number of a fixed pseudo-random sequence, so that all ranks draw the same.
pub fn random(index: u64) -> u64 {
    let mixed = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed ^ mixed >> 31
}

pub fn initial_weights() -> Vec<f32> {
    let uniform = |index: u64| (random(!index) >> 40) as f32 / (1 << 23) as f32 - 1.0;
    (0..WEIGHTS as u64).map(|index| 0.1 * uniform(index)).collect()
}
