//! Fuzzes the TCP store's parser and server, with bytes from several clients.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rankwise_store::__private::fuzz_server(bytes));
