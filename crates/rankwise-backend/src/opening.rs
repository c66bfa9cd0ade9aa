//! Keeps backends that open one another from overflowing the stack.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};

use crate::{Error, ErrorKind, Result};

/// How many backends one string may stack.
const MAX_DEPTH: usize = 16;

thread_local! {
    /// The strings of the backends that this thread is opening, outermost first.
    static SELECTIONS: RefCell<Vec<OsString>> = const { RefCell::new(Vec::new()) };
}

/// Marks a backend as being opened, until this is dropped.
pub(crate) struct Opening(());

impl Opening {
    pub fn begin(selection: &OsStr) -> Result<Self> {
        SELECTIONS.with_borrow_mut(|selections| {
            let message = if selections.iter().any(|outer| outer == selection) {
                format!(
                    "{selection:?} opens itself; name the backend that it wraps after a colon, and have \
                     it pass that to AnyBackend::open"
                )
            } else if selections.len() == MAX_DEPTH {
                format!("a backend string stacks at most {MAX_DEPTH} backends")
            } else {
                selections.push(selection.to_owned());
                return Ok(Self(()));
            };
            Err(Error::new(ErrorKind::InvalidConfig, message))
        })
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        SELECTIONS.with_borrow_mut(Vec::pop);
    }
}
