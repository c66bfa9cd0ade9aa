//! Groups on the host.

mod bad_input;
mod byte_strings;
mod coalescing;
mod composed;
mod conformance;
mod extensions;
mod failures;
mod futures;
mod handoffs;
mod init;
mod layers;
mod mesh;
mod plugin_calls;
mod plugin_growth;
mod plugin_loading;
mod polling;
mod registered;
mod rendezvous;
mod shm;
mod starting;
mod tcp;
mod types;
mod work;
