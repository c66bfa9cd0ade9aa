//! The example layer and the example extension, as an operator meets them.

use std::path::Path;

use rankwise_tests::plugin;
use serde_json::json;

use crate::{rankwise, rankwise_with};

#[test]
fn the_log_layer_is_stacked_by_name_and_logs_each_call() {
    let log = plugin("log");
    let folder = [("RANKWISE_PLUGIN_PATH", Path::new(&log).parent().unwrap())];
    for inner in ["shm", "acme"] {
        let flags = format!("check dump/records --ranks 2 --json --backend log:{inner}");
        let output = rankwise_with(&folder, &flags, &[]);
        assert_eq!(output.code, Some(0), "{}", output.stderr);
        let lines: Vec<_> =
            output.stderr.lines().filter(|line| line.starts_with("rank 1 in")).collect();
        let [line] = lines[..] else { panic!("{}", output.stderr) };
        assert!(line.contains(": all_reduce f32[3] \"probe\" at "), "{line}");
        assert!(line.contains("lifecycle.rs:") && line.contains(" took "), "{line}");
    }
}

#[test]
fn doctor_lists_hints_capabilities_and_extensions() {
    let backend = format!("{}:{}", plugin("log"), plugin("acme"));
    let layered = &rankwise("doctor --json --backend", &[&backend]).json()[0]["requested"];
    assert_eq!(layered["hints"], json!(["log_min_us"]));
    assert_eq!(layered["extensions"], json!([{ "name": "acme", "version": 1 }]));

    let text = rankwise("doctor --backend", &[&plugin("acme")]).stdout;
    let expected = "        implements: transfers of i8, u8, i32, u32, i64, u64, f16, bf16, f32, f64\n        \
                    extension: acme, version 1\n";
    assert!(text.contains(expected), "{text}");
}
