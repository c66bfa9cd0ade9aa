//! The handles that applications hold: [`ProcessGroup`] and [`Link`].
//!
//! Their generic methods only wrap their arguments in a [`Request`](crate::op::Request) and pass it to
//! a [`GroupHandle`], which has no type parameters. So an application compiles very little of this.

mod alloc;
mod bytes;
mod closer;
mod coalesce;
mod composite;
mod connection_agreement;
mod derive;
mod extension;
mod handle;
mod link;
mod link_connect;
mod link_state;
mod mesh;
#[cfg(test)]
mod model;
mod operations;
mod other_device;
mod owner;
mod process_group;
mod shrink;
mod start;
mod values;

pub(crate) use self::connection_agreement::agree_on_connection;
pub use self::extension::Extension;
pub(crate) use self::handle::GroupHandle;
pub use self::link::{Link, LinkStart};
pub use self::mesh::Mesh;
pub use self::process_group::ProcessGroup;
pub use self::start::Start;
