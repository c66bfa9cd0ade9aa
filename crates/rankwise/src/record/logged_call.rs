//! What the call log keeps of one call, and how a dump shows that.

use std::fmt;
use std::sync::Arc;

use rankwise_backend::{OpKind, Transfer};

use super::CallDump;
use crate::op::{Call, PackedSummary, Shape, SourceLine, Summary};
use crate::util::hash::mix;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LoggedCall {
    pub fingerprint: u64,
    summary: PackedSummary,
    location: SourceLine,
    label: Option<Arc<str>>,
    origins: BufferOrigins,
    within: Option<Within>,
}

/// The operation that a logged call is a part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Within {
    /// An uneven collective.
    Uneven(OpKind),
    /// The calls count from 1.
    Coalesced { number: u16, count: u16 },
}

/// For each buffer of a call, the number of the `alloc` that gave it, or 0 for ordinary memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BufferOrigins {
    pub input: u32,
    pub output: u32,
}

impl BufferOrigins {
    pub const ORDINARY: Self = Self { input: 0, output: 0 };

    /// Makes a call's fingerprint cover these.
    #[inline]
    pub fn mix_into(self, fingerprint: u64) -> u64 {
        if self == Self::ORDINARY {
            return fingerprint;
        }
        mix(fingerprint, u64::from(self.input) << 32 | u64::from(self.output))
    }
}

impl fmt::Display for BufferOrigins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.input != 0 && self.input == self.output {
            return write!(f, ", buffer from alloc {}", self.input);
        }
        if self.input != 0 {
            write!(f, ", input from alloc {}", self.input)?;
        }
        if self.output != 0 {
            write!(f, ", output from alloc {}", self.output)?;
        }
        Ok(())
    }
}

impl LoggedCall {
    #[inline]
    pub fn new(summary: PackedSummary, fingerprint: u64, call: &Call<'_>) -> Self {
        Self {
            fingerprint,
            summary,
            location: call.location,
            label: call.label_text().cloned(),
            origins: BufferOrigins::ORDINARY,
            within: None,
        }
    }

    #[inline]
    pub fn of_transfer(transfer: &Transfer, call: &Call<'_>) -> Self {
        let &Transfer { direction, peer, buffer, fingerprint, .. } = transfer;
        let summary = Summary::Transfer {
            direction,
            peer,
            shape: Shape::of(buffer),
            composite: call.composite,
        };
        Self::new(summary.pack(), fingerprint, call)
    }

    #[inline]
    pub fn with_origins(self, origins: BufferOrigins) -> Self {
        Self { origins, ..self }
    }

    #[inline]
    pub fn within(self, within: Within) -> Self {
        Self { within: Some(within), ..self }
    }

    pub(super) fn dump(&self) -> CallDump {
        let mut text = match self.within {
            Some(Within::Uneven(kind)) => format!("{kind}: "),
            Some(Within::Coalesced { number, count }) => {
                format!("coalesced call {number} of {count}, ")
            }
            None => String::new(),
        };
        if let Some(summary) = self.summary.unpack() {
            text += &format!("{summary}{}", self.origins);
        }
        CallDump::new(self.fingerprint, text, self.label.as_deref(), self.location)
    }
}
