//! [`BackendInfo`], by which a backend tells the group its name and capabilities.

use std::fmt;
use std::path::PathBuf;

use crate::OpKind;

/// A backend's name, library and capabilities.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackendInfo {
    /// The name that users select it by.
    pub name: String,
    /// The version of the library that moves the data.
    pub version: String,
    /// Who makes that library.
    pub vendor: Option<String>,
    /// Where that library was loaded from.
    pub library: Option<PathBuf>,
    /// The [kind](crate::DeviceId::kind) of memory that it works on.
    pub device_kind: String,
    /// The keys of the hints that it understands. The group rejects any other.
    pub hints: Vec<String>,
    /// Whether the backend compares fingerprints and uneven counts itself; see
    /// [`with_compares_calls`](Self::with_compares_calls).
    pub compares_calls: bool,
    /// The operations that it implements, as a set of [`OpKind::bit`]s.
    ops: u64,
}

impl BackendInfo {
    /// A host backend that implements [`OpKind::Transfers`] alone.
    pub fn new(name: impl Into<String>, version: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            version: version.into(),
            vendor: None,
            library: None,
            device_kind: "host".into(),
            hints: Vec::new(),
            compares_calls: false,
            ops: OpKind::Transfers.bit(),
        }
    }

    /// Adds operations that the backend implements itself; the group composes the rest.
    ///
    /// The group cannot compute on a device, so a device backend needs at least
    /// [`OpKind::AllReduce`] and [`OpKind::Reduce`].
    #[must_use]
    pub fn with_ops(mut self, ops: impl IntoIterator<Item = OpKind>) -> Self {
        for op in ops {
            self.ops |= op.bit();
        }
        self
    }

    /// Sets the kind of device memory that the backend works on.
    #[must_use]
    pub fn with_device_kind(self, kind: impl Into<String>) -> Self {
        Self { device_kind: kind.into(), ..self }
    }

    /// Sets the maker of the library.
    #[must_use]
    pub fn with_vendor(self, vendor: impl Into<String>) -> Self {
        Self { vendor: Some(vendor.into()), ..self }
    }

    /// Sets the path of the loaded library.
    #[must_use]
    pub fn with_library(self, path: impl Into<PathBuf>) -> Self {
        Self { library: Some(path.into()), ..self }
    }

    /// Declares that the backend detects mismatched calls itself, so that the group need not compare
    /// them through the store. The backend then promises two things:
    ///
    /// - If ranks disagree about a launch, it fails on all of them, and none gets wrong data.
    /// - A launch fails if a rank that it needs has destroyed its communicator.
    #[doc(alias = "desync")]
    #[must_use]
    pub fn with_compares_calls(self, compares_calls: bool) -> Self {
        Self { compares_calls, ..self }
    }

    /// Adds hint keys.
    #[must_use]
    pub fn with_hints(mut self, keys: impl IntoIterator<Item: Into<String>>) -> Self {
        self.hints.extend(keys.into_iter().map(Into::into));
        self
    }

    /// Whether the backend implements `op` itself.
    #[inline]
    pub fn supports(&self, op: OpKind) -> bool {
        self.ops & op.bit() != 0
    }

    /// The operations that the backend implements itself.
    pub fn ops(&self) -> impl Iterator<Item = OpKind> {
        OpKind::ALL.iter().copied().filter(|&op| self.supports(op))
    }
}

impl fmt::Display for BackendInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)?;
        if let Some(vendor) = &self.vendor {
            write!(f, " by {vendor}")?;
        }
        if let Some(library) = &self.library {
            write!(f, " ({})", library.display())?;
        }
        Ok(())
    }
}
