//! Injects each kind of fault into a job of real processes, and checks the error on every rank.
//!
//! A test shortens the timeout only if the timeout is what should detect its fault. The default is
//! longer than a test may take, so a fault that only the timeout would catch fails the test.

mod bindings;
mod cuts;
mod dumps;
mod false_alarms;
mod forks;
mod grows;
mod harness;
mod leaks;
mod links;
mod losses;
mod mismatches;
mod setup_waits;
mod shortages;
mod shrinks;
mod stalls;
mod stores;
mod teardown;
mod void_data;
