//! The calls that the `acme` backend adds to rankwise.
//!
//! ```no_run
//! use acme_extras::AcmeExtras;
//! use rankwise::{Device, ProcessGroup};
//!
//! let group = ProcessGroup::from_env(Device::host())?;
//! let mut gradients = vec![1.5; 1024];
//! group.extension::<AcmeExtras>()?.compressed_all_reduce(&mut gradients, 2)?;
//! # Ok::<(), rankwise::Error>(())
//! ```

use rankwise::{Error, ErrorKind, Extension, ExtensionCall, ProcessGroup, Result};

/// From [`ProcessGroup::extension`].
#[derive(Clone, Debug)]
pub struct AcmeExtras(ProcessGroup);

impl Extension for AcmeExtras {
    const NAME: &str = "acme";
    const VERSION: u32 = 1;

    fn new(group: ProcessGroup) -> Self {
        Self(group)
    }
}

impl AcmeExtras {
    /// Replaces `values` with their sum over all ranks, after cutting each to its leading 2 or 3 bytes.
    #[track_caller]
    pub fn compressed_all_reduce(&self, values: &mut [f32], bytes_kept: u8) -> Result<()> {
        if !(2..=3).contains(&bytes_kept) {
            let message = format!("compressed_all_reduce keeps 2 or 3 bytes, not {bytes_kept}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let arguments = [bytes_kept];
        let call =
            ExtensionCall::new(Self::NAME, "compressed_all_reduce").with_arguments(&arguments);
        // SAFETY: this call takes one buffer of `f32`, and that one byte.
        unsafe { self.0.call_extension(call, values) }
    }
}
