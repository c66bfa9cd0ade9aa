//! Shared libraries for tests: compiled on the spot, built by cargo, or broken on purpose.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Compiles `source` into the shared library `folder/name`.
///
/// The source is C, or C++ if `flags` include `-xc++`. It may include the plugin ABI's header.
pub fn compile_library(folder: &Path, name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let header = include_str!("rankwise_plugin.h");
    std::fs::write(folder.join("rankwise_plugin.h"), header).unwrap();
    let is_cpp = flags.contains(&"-xc++");
    let extension = if is_cpp { "cc" } else { "c" };
    let input = folder.join(format!("{name}.{extension}"));
    let output = folder.join(name);
    std::fs::write(&input, source).unwrap();

    let mut compiler = if is_cpp { compiler("CXX", "c++") } else { compiler("CC", "cc") };
    compiler.args(["-shared", "-fPIC", "-pthread", "-Wall", "-o"]).args([&output, &input]);
    compiler.args(flags.iter().filter(|&&flag| flag != "-xc++"));
    let status = compiler.status().unwrap();
    assert!(status.success(), "{compiler:?} failed");
    output
}

/// The compiler that the environment names in `variable`, or else `default`.
fn compiler(variable: &str, default: &str) -> Command {
    Command::new(std::env::var_os(variable).unwrap_or_else(|| default.into()))
}

/// The path of one of the workspace's plugins, which cargo builds beside the test program.
pub fn plugin(name: &str) -> String {
    let file = format!("librankwise_{}.so", name.replace('-', "_"));
    std::env::current_exe().unwrap().with_file_name(file).display().to_string()
}

/// Makes files in `folder` that cannot be loaded as a library, some of them from a `good` one.
/// Returns each path with the text that its error must contain.
pub fn broken_libraries(folder: &Path, good: &Path) -> Vec<(PathBuf, &'static str)> {
    let bytes = std::fs::read(good).unwrap();
    let write = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.join(name), bytes).unwrap();
        folder.join(name)
    };
    // Bytes 18 and 19 of an ELF header name the processor, and 21 is 64-bit PowerPC.
    let for_powerpc = [&bytes[..18], &[21, 0], &bytes[20..]].concat();
    let unresolved = "extern int absent(void); int call(void) { return absent(); }";
    std::os::unix::fs::symlink("elsewhere", folder.join("dangling.so")).unwrap();
    vec![
        (folder.join("missing.so"), "No such file"),
        (folder.join("dangling.so"), "a link to elsewhere"),
        (write("versioned.so.2", b"").with_extension(""), "has versioned.so.2"),
        (write("short.so", b"hi"), "not a shared library"),
        (folder.to_owned(), "a directory"),
        (write("text.so", b"INPUT(libnccl.so.2)"), "not a shared library"),
        (write("cut.so", &bytes[..bytes.len() / 3]), "truncated"),
        (write("foreign.so", &for_powerpc), "another processor"),
        (compile_library(folder, "unresolved.so", unresolved, &[]), "undefined symbol: absent"),
    ]
}
