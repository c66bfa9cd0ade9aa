//! Fuzzes the parsing and analysis of dumps, as `rankwise trace` does them. Each input line is one dump.
#![no_main]

#[path = "../crates/rankwise-cli/src/trace/perfetto.rs"]
mod perfetto;
#[path = "../crates/rankwise-cli/src/trace/straggler.rs"]
mod straggler;

use rankwise::GroupDump;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let dumps: Vec<_> = text.lines().filter_map(|line| GroupDump::from_json(line).ok()).collect();
    for dump in &dumps {
        let json = dump.to_json();
        assert_eq!(GroupDump::from_json(&json).unwrap().to_json(), json);
        let _ = rankwise::__private::diagnose(&dump.group, &dumps).map(|error| error.to_string());
    }
    let _ = straggler::find(&Vec::from_iter(&dumps)).map(|found| found.to_string());
    perfetto::write_timeline(&dumps, std::io::sink()).unwrap();
});
