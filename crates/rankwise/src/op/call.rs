//! One call by the application: its options and its source line.

use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{CallSite, Error};

use super::{Composite, SourceLine};
use crate::memory::Device;
use crate::util::hash;

/// What a handle applies to every call that is made through it.
#[derive(Clone, Debug)]
pub(crate) struct CallOptions {
    /// The group's device, with the stream that calls are ordered on.
    pub device: Device,
    pub timeout: Option<Duration>,
    pub label: Option<Label>,
    /// Replaces the caller's source line, for libraries that call on a user's behalf.
    pub location: Option<SourceLine>,
    /// This rank's factor in a pre-multiplied sum.
    pub premul_factor: f64,
}

/// The application's names for a call: a checked label, an unchecked one, or both.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    /// What is recorded and shown.
    pub text: Arc<str>,
    /// The hash of the checked label. It goes into the call's fingerprints.
    pub hash: Option<u64>,
    checked: Option<Arc<str>>,
    unchecked: Option<Arc<str>>,
}

impl Label {
    /// It keeps the checked label of `earlier`, so that a library's label does not end its caller's check.
    pub fn unchecked(text: Arc<str>, earlier: Option<&Self>) -> Self {
        Self::new(earlier.and_then(|label| label.checked.clone()), Some(text))
    }

    /// It keeps the unchecked label of `earlier`.
    pub fn checked(text: Arc<str>, earlier: Option<&Self>) -> Self {
        Self::new(Some(text), earlier.and_then(|label| label.unchecked.clone()))
    }

    fn new(checked: Option<Arc<str>>, unchecked: Option<Arc<str>>) -> Self {
        let text = match (&checked, &unchecked) {
            (Some(checked), Some(unchecked)) => format!("{checked}: {unchecked}").into(),
            _ => checked.clone().or_else(|| unchecked.clone()).unwrap_or_default(),
        };
        Self { text, hash: checked.as_deref().map(hash::of_text), checked, unchecked }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub options: &'a CallOptions,
    pub location: SourceLine,
    /// Set if the call consists of several operations.
    pub composite: Option<Composite>,
}

impl CallOptions {
    pub const fn new(device: Device, timeout: Option<Duration>) -> Self {
        Self { device, timeout, label: None, location: None, premul_factor: 1.0 }
    }

    /// Adds to the checked label, and keeps what the application has put there.
    pub fn add_checked_detail(&mut self, detail: &str) {
        let earlier = self.label.as_ref();
        let text = match earlier.and_then(|label| label.checked.as_ref()) {
            Some(checked) => format!("{checked}, {detail}").into(),
            None => detail.into(),
        };
        self.label = Some(Label::checked(text, earlier));
    }

    /// A call from the nearest source line outside the chain of `#[track_caller]` functions.
    #[inline]
    #[track_caller]
    pub fn call(&self) -> Call<'_> {
        self.call_at(self.location.unwrap_or(SourceLine::caller()))
    }

    #[inline]
    pub fn call_at(&self, location: SourceLine) -> Call<'_> {
        Call { options: self, location, composite: None }
    }
}

impl Call<'_> {
    #[inline]
    pub fn label_text(&self) -> Option<&Arc<str>> {
        Some(&self.options.label.as_ref()?.text)
    }

    #[inline]
    pub fn label_hash(&self) -> Option<u64> {
        self.options.label.as_ref()?.hash
    }

    #[inline]
    pub fn site(&self) -> CallSite<'_> {
        let mut site = CallSite::default();
        site.file = self.location.file();
        site.line = self.location.line();
        site.label = self.label_text().map(Arc::as_ref);
        site
    }

    /// Such as `subgroup at main.rs:9`.
    pub fn describe(&self, method: &str) -> String {
        format!("{method} at {}", self.location)
    }

    /// Puts the method's name and the call's source line before the message of `error`.
    #[cold]
    pub fn add_context(&self, method: &str, error: Error) -> Error {
        error.context(self.describe(method))
    }
}
