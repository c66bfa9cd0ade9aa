//! Started operations, which own their buffers and run in the background, and what follows them.
//!
//! [`Work`] is a thin typed wrapper. Everything behind it handles values as `Box<dyn Any>`, so an
//! application compiles none of that again for its own types.

mod comm_ref;
mod completion;
mod continuation;
mod erased;
mod launched;
mod output;
mod rejected;
mod slot;
mod stage;
mod submit;
mod task;
mod typed;
mod waker;

pub use self::completion::Completion;
pub(crate) use self::output::OwnedRequest;
pub use self::rejected::Rejected;
pub(crate) use self::submit::{Submitted, submit};
pub(crate) use self::task::submit_task;
pub(crate) use self::typed::restore_type;
pub use self::typed::{Awaitable, Chain, Sequential, Work};
