//! [`BackendInfo`], by which a backend tells the group its name and capabilities.

use std::fmt;
use std::path::PathBuf;

use rankwise_util::hash;

use crate::capabilities::Capabilities;
use crate::{
    Capability, DType, DeviceId, Error, ErrorKind, ExtensionInfo, OpKind, ReduceOp, Result,
};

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
    /// The calls of its own that it offers.
    pub extensions: Vec<ExtensionInfo>,
    /// The C type of the handle that it lends to applications, such as `ncclComm_t`.
    pub native_handle: Option<String>,
    /// What it implements itself.
    capabilities: Capabilities,
    /// The [`hash`](Self::hash) of the backend that this one composes for, or 0.
    pub(crate) wrapped_hash: u64,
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
            extensions: Vec::new(),
            native_handle: None,
            capabilities: Capabilities::NONE,
            wrapped_hash: 0,
        }
        .with_ops([OpKind::Transfers])
    }

    /// Adds operations that the backend implements itself, for all of [`DType::BASIC`] and
    /// [`ReduceOp::BASIC`]. The group composes the rest.
    ///
    /// The group cannot compute on a device. So it refuses a reduction there, unless the backend has it
    /// for [`OpKind::AllReduce`] or [`OpKind::Reduce`].
    #[must_use]
    pub fn with_ops(self, ops: impl IntoIterator<Item = OpKind>) -> Self {
        self.with_capability(ops, DType::BASIC, ReduceOp::BASIC)
    }

    /// Adds operations that the backend implements itself, for just these types and reductions. Only the
    /// operations that reduce look at `reductions`.
    ///
    /// Write the lists out, since `ALL` would also claim what a later release adds.
    #[must_use]
    pub fn with_capability(
        mut self,
        ops: impl IntoIterator<Item = OpKind>,
        dtypes: &[DType],
        reductions: &[ReduceOp],
    ) -> Self {
        for op in ops {
            self.capabilities.insert(op, dtypes, reductions);
        }
        self
    }

    /// Offers an extension, whose calls `launch` then gets as [`Op::Extension`](crate::Op::Extension).
    ///
    /// A higher `version` may only add calls. For any other change, choose a new name.
    #[must_use]
    pub fn with_extension(mut self, name: impl Into<String>, version: u32) -> Self {
        let name = name.into();
        self.extensions.retain(|extension| extension.name != name);
        self.extensions.push(ExtensionInfo { name, version });
        self
    }

    /// Offers to lend each communicator's handle, whose C type is `type_name`. `launch` then gets
    /// [`Op::Native`](crate::Op::Native).
    #[must_use]
    pub fn with_native_handle(self, type_name: impl Into<String>) -> Self {
        Self { native_handle: Some(type_name.into()), ..self }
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

    /// Whether the backend implements `op` itself, for all basic types and reductions.
    #[inline]
    pub fn supports(&self, op: OpKind) -> bool {
        self.capabilities.contains_basic(op)
    }

    /// The operations that the backend [`supports`](Self::supports).
    pub fn ops(&self) -> impl Iterator<Item = OpKind> {
        OpKind::ALL.iter().copied().filter(|&op| self.supports(op))
    }

    /// All that the backend implements itself.
    pub fn capabilities(&self) -> Vec<Capability> {
        self.capabilities.to_list()
    }

    pub(crate) fn remove_op(&mut self, op: OpKind) {
        self.capabilities.remove(op);
    }

    /// Whether the backend implements this itself. `reduction` is ignored unless `op` reduces.
    #[inline]
    pub(crate) fn implements(&self, op: OpKind, dtype: DType, reduction: ReduceOp) -> bool {
        self.capabilities.contains(op, dtype, reduction)
    }

    /// A hash of what it offers, and of what any backend below it does. Ranks that differ in it would compose
    /// or refuse a call differently.
    #[doc(hidden)]
    pub fn hash(&self) -> u64 {
        let offers = hash::of_text(&format!("{:?} {:?}", self.extensions, self.native_handle));
        let is_on_host = self.device_kind == DeviceId::HOST.kind();
        hash::mix(hash::mix(self.wrapped_hash, offers), self.capabilities.hash(is_on_host))
    }

    /// Fails, and says what there is instead, unless the backend offers this or a later version of the
    /// extension called `name`.
    #[doc(hidden)]
    pub fn check_extension(&self, name: &str, version: u32) -> Result<()> {
        let problem = match self.extensions.iter().find(|offered| offered.name == name) {
            Some(offered) if offered.version >= version => return Ok(()),
            Some(offered) => format!(
                "has version {} of the extension {name:?}, but {version} is needed; upgrade it",
                offered.version
            ),
            None => {
                let names: Vec<_> = self.extensions.iter().map(|offered| &offered.name).collect();
                let others = if names.is_empty() {
                    "nor any other".into()
                } else {
                    format!("only {names:?}")
                };
                format!("has no extension {name:?}, {others}; select a backend that has it")
            }
        };
        let message = format!("{} {} {problem}", self.name, self.version);
        Err(Error::new(ErrorKind::Unsupported, message))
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
