//! Reads the dumps of the latest run in a folder.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::{fmt, fs};

use rankwise::{Error, ErrorKind, GroupDump, Result};
use serde::Serialize;

use crate::output::usage_error;

pub struct DumpFolder {
    /// At least one dump, sorted by rank in the job.
    pub dumps: Vec<GroupDump>,
    pub skipped: Vec<SkippedFile>,
}

/// A file that is named like a dump, but was not used.
#[derive(Serialize)]
pub struct SkippedFile {
    file: String,
    reason: String,
}

impl DumpFolder {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut parsed = Vec::new();
        let mut skipped = Vec::new();
        for file in dump_file_names(folder)? {
            match read_dump(&folder.join(&file)) {
                Ok(dump) => parsed.push((file, dump)),
                Err(reason) => skipped.push(SkippedFile { file, reason }),
            }
        }

        // The newest dump under each root group decides which run of that group is the latest.
        parsed.sort_by_key(|(_, dump)| std::cmp::Reverse(dump.time_ns));
        let mut latest_job_by_root = HashMap::new();
        let mut seen_ranks = HashSet::new();
        let mut dumps = Vec::new();
        for (file, dump) in parsed {
            let latest_job = *latest_job_by_root.entry(dump.root.clone()).or_insert(dump.job);
            if dump.job != latest_job {
                skipped.push(SkippedFile { file, reason: "it is from an earlier run".into() });
                continue;
            }
            let is_first_of_rank = seen_ranks.insert((dump.group.clone(), dump.rank));
            if is_first_of_rank {
                dumps.push(dump);
            } else {
                skipped.push(SkippedFile { file, reason: "its rank has another dump".into() });
            }
        }

        if dumps.is_empty() {
            return Err(no_dump_error(folder, &skipped));
        }
        dumps.sort_by_key(GroupDump::job_rank);
        Ok(Self { dumps, skipped })
    }
}

fn dump_file_names(folder: &Path) -> Result<Vec<String>> {
    let hint = "name the folder that RANKWISE_DUMP_DIR named";
    let entries = folder.read_dir().map_err(|cause| {
        usage_error(format!("cannot read {}: {cause}; {hint}", folder.display()))
    })?;
    let mut names: Vec<_> =
        entries.flatten().map(|entry| entry.file_name().display().to_string()).collect();
    names.retain(|name| name.starts_with("rank-") && name.ends_with(".json"));
    names.sort();
    Ok(names)
}

fn no_dump_error(folder: &Path, skipped: &[SkippedFile]) -> Error {
    let message = format!("{} holds no usable dump", folder.display());
    if skipped.is_empty() {
        return usage_error(format!(
            "{message}; a rank writes them to RANKWISE_DUMP_DIR after a failure, or on save_dump"
        ));
    }
    let reasons: String = skipped.iter().map(|file| format!("\n  {file}")).collect();
    Error::new(ErrorKind::Unavailable, message + &reasons)
}

fn read_dump(file: &Path) -> Result<GroupDump, String> {
    // Reading a pipe would block.
    if !file.is_file() {
        return Err("it is not a regular file".into());
    }
    let json = fs::read_to_string(file).map_err(|cause| cause.to_string())?;
    GroupDump::from_json(&json).map_err(|error| error.to_string())
}

impl fmt::Display for SkippedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "skipped {}: {}", self.file, self.reason)
    }
}
