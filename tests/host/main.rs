//! Groups on the host.

mod bad_input;
mod conformance;
mod failures;
mod futures;
mod plugin_calls;
mod plugin_loading;
mod polling;
mod rendezvous;
mod shm;
mod starting;
mod work;
