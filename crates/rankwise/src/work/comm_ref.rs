//! The reference with which a `Work` keeps its communicator alive.

use std::ops::Deref;
use std::sync::Arc;

use crate::engine::OwnedComm;
use crate::util::thread;

/// A `Work` can outlive its group's handles, and so hold the last reference. Freeing a communicator can
/// take seconds, and a poll must not block, so dropping this leaves that to another thread.
#[derive(Clone)]
pub(super) struct CommRef(Option<Arc<OwnedComm>>);

impl CommRef {
    pub fn new(comm: Arc<OwnedComm>) -> Self {
        Self(Some(comm))
    }
}

impl Deref for CommRef {
    type Target = OwnedComm;

    fn deref(&self) -> &OwnedComm {
        self.0.as_ref().expect("only the drop takes the reference")
    }
}

impl Drop for CommRef {
    fn drop(&mut self) {
        let Some(last) = self.0.take().and_then(Arc::into_inner) else { return };
        if !last.state.owning_process.is_current() {
            return std::mem::forget(last);
        }
        last.stash.release_finished();
        // If no thread can be started, it is freed here after all.
        let _ = thread::spawn("free", move || drop(last));
    }
}
