//! An extension's call as a request keeps it, and as the flight recorder does.

use std::collections::BTreeMap;
use std::fmt;

use parking_lot::Mutex;
use rankwise_backend::ExtensionCall;
use rankwise_util::ProcessLocal;

use crate::util::hash;

/// A copy of a call's names and arguments, since a started call outlives its caller's.
pub(crate) struct OwnedExtensionCall {
    extension: String,
    name: String,
    arguments: Vec<u8>,
    local_arguments: Vec<u8>,
    is_uneven: bool,
}

impl OwnedExtensionCall {
    pub fn new(call: ExtensionCall<'_>) -> Box<Self> {
        Box::new(Self {
            extension: call.extension.into(),
            name: call.name.into(),
            arguments: call.arguments.into(),
            local_arguments: call.local_arguments.into(),
            is_uneven: call.is_uneven,
        })
    }

    pub fn borrow(&self) -> ExtensionCall<'_> {
        let mut call = ExtensionCall::new(&self.extension, &self.name)
            .with_arguments(&self.arguments)
            .with_local_arguments(&self.local_arguments);
        call.is_uneven = self.is_uneven;
        call
    }
}

/// The hash of a call's name, which fits in a record and is the same on all ranks. It displays as the name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExtensionName(pub(super) u32);

/// The name of every call that this process has made.
static NAMES: ProcessLocal<Mutex<BTreeMap<u32, String>>> = ProcessLocal::new();

impl ExtensionName {
    #[cold]
    pub fn of(call: &ExtensionCall<'_>) -> Self {
        let hash = hash::mix(hash::of_text(call.extension), hash::of_text(call.name));
        // The high bits are the well-mixed ones.
        let hash = (hash >> u32::BITS) as u32;
        NAMES.get().lock().entry(hash).or_insert_with(|| call.to_string());
        Self(hash)
    }
}

impl fmt::Display for ExtensionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = NAMES.get().lock().get(&self.0).cloned();
        f.write_str(name.as_deref().unwrap_or("an extension"))
    }
}
