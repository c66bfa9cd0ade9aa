//! Dumps on disk. A file is there whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_backend::{Dump, Error, Result};
use rankwise_util::ProcessLocal;

use super::full_dump;
use super::torch::{self, TorchRecords};
use crate::config::timeouts::BACKEND_DUMP_TIMEOUT;
use crate::record::GroupDump;
use crate::state::{DumpedState, GroupInfo, GroupRegistry, GroupState};
use crate::util::error::invalid_config;
use crate::util::{hash, thread};

/// File systems allow 255 bytes in a name, and the rank and the hash need some of them.
const MAX_GROUP_NAME_IN_FILE_NAME: usize = 100;

/// Held from taking the dumps until they are written, or an older dump could replace a newer one.
pub(super) static WRITE_LOCK: ProcessLocal<Mutex<()>> = ProcessLocal::new();

/// Writes the dumps of all this rank's groups, and returns the path of the one for `group`.
pub(crate) fn save_dumps(group: &Arc<GroupState>) -> Result<PathBuf> {
    group.check_not_inherited()?;
    let Some(folder) = &group.job.settings.dump_dir else {
        return Err(invalid_config(
            "dumps have nowhere to go; set RANKWISE_DUMP_DIR or Builder::dump_dir",
        ));
    };
    let groups = all_groups_starting_with(group);
    let _writing = WRITE_LOCK.get().lock();
    write_groups(folder, &groups, &groups)?;
    Ok(folder.join(file_name(&group.info)))
}

/// The registry may have forgotten `group` already, and it matters most, so it goes first.
pub(super) fn all_groups_starting_with(group: &Arc<GroupState>) -> Vec<Arc<GroupState>> {
    let mut groups = GroupRegistry::all_groups_of_rank(&group.job);
    groups.retain(|other| other.info.id != group.info.id);
    groups.insert(0, Arc::clone(group));
    groups
}

/// Writes a file for each of `changed`, and PyTorch's file for `all`. The caller holds [`WRITE_LOCK`].
pub(super) fn write_groups(
    folder: &Path,
    changed: &[Arc<GroupState>],
    all: &[Arc<GroupState>],
) -> Result<()> {
    let Some(first) = changed.first() else { return Ok(()) };
    for (group, backend_dump) in changed.iter().zip(backend_dumps(changed)?) {
        // A file that cannot be written is not tried again for each further group that fails.
        *group.dumped.lock() = Some(present_state(group));
        write_json(folder, &file_name(&group.info), &full_dump(group, backend_dump))?;
    }
    let records = all.iter().map(|group| TorchRecords::of(group)).collect();
    write_torch_file(folder, first.info.job_rank(), records)
}

/// Whether the group has made no call and found no root cause since its file was written.
pub(super) fn is_file_current(group: &GroupState) -> bool {
    let present = present_state(group);
    *group.dumped.lock() == Some(present)
}

fn present_state(group: &GroupState) -> DumpedState {
    DumpedState {
        last_call: group.recorder.last_call().map_or(0, |call| call.sequence),
        has_root_cause: group.lifecycle().root_cause().is_some(),
    }
}

pub(super) fn write_json(folder: &Path, file_name: &str, dump: &GroupDump) -> Result<()> {
    write_atomically(&folder.join(file_name), dump.to_json().as_bytes())
}

pub(super) fn write_torch_file(
    folder: &Path,
    rank: usize,
    groups: Vec<TorchRecords>,
) -> Result<()> {
    write_atomically(&folder.join(format!("torch_trace_{rank}")), &torch::pickle(groups)?)
}

/// One entry for each group. A backend that is stuck must not keep our own records off the disk.
fn backend_dumps(groups: &[Arc<GroupState>]) -> Result<Vec<Option<Dump>>> {
    let controls: Vec<_> = groups.iter().map(|group| group.control.clone()).collect();
    let dumps = thread::run_with_timeout("dump", BACKEND_DUMP_TIMEOUT, move || {
        controls.iter().map(|control| control.upgrade()?.backend_dump()).collect()
    })?;
    Ok(dumps.unwrap_or_else(|| vec![None; groups.len()]))
}

/// A group's name may hold any character. The file's name has its letters and digits, and if that
/// loses anything, a hash of the whole name.
pub(super) fn file_name(group: &GroupInfo) -> String {
    let words = group.name.split(|c: char| !c.is_ascii_alphanumeric());
    let mut stem = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    stem.truncate(MAX_GROUP_NAME_IN_FILE_NAME);
    if stem != group.name {
        let hash = hash::of_text(&group.name);
        stem += &format!(".{:08x}", hash >> 32);
    }
    format!("rank-{}.{stem}.json", group.job_rank())
}

fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let draft = path.with_file_name(format!(".{:x}.draft", hash::nonce()));
    write_and_rename(&draft, path, bytes).map_err(|cause| {
        let _ = fs::remove_file(&draft);
        Error::system(format_args!("write the dump {}", path.display()), cause)
    })
}

fn write_and_rename(draft: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    // The folder was made at start-up, but may have been cleaned away during a long job.
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let mut file = File::create_new(draft)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    fs::rename(draft, path)
}
