//! Groups on the host.

mod bad_input;
mod composed;
mod conformance;
mod extensions;
mod failures;
mod futures;
mod init;
mod layers;
mod plugin_calls;
mod plugin_growth;
mod plugin_loading;
mod polling;
mod rendezvous;
mod shm;
mod starting;
mod tcp;
mod types;
mod work;
