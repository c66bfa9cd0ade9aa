//! A stand-in for a vendor's layer.

use rankwise_backend::{Init, Layer, Result};

/// A layer that overrides nothing.
#[derive(Clone, Copy, Debug)]
pub struct Transparent;

// SAFETY: it changes neither the communicators, the info nor a launch.
unsafe impl Layer for Transparent {
    const NAME: &str = "transparent";
    type State = ();

    fn open() -> Result<Self> {
        Ok(Self)
    }

    fn new_state(&self, _: &Init<'_>) -> Result<()> {
        Ok(())
    }
}
