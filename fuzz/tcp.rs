//! Fuzzes the tcp backend's handshake, and its readers of addresses and farewells.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rankwise_tcp::fuzz(bytes));
