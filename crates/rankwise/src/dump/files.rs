//! Dumps on disk. A file is there whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_backend::{Dump, Error, Result};
use rankwise_util::ProcessLocal;

use super::{full_dump, torch};
use crate::config::timeouts::BACKEND_DUMP_TIMEOUT;
use crate::state::{GroupInfo, GroupRegistry, GroupState};
use crate::util::error::invalid_config;
use crate::util::{hash, thread};

/// File systems allow 255 bytes in a name, and the rank and the hash need some of them.
const MAX_GROUP_NAME_IN_FILE_NAME: usize = 100;

/// Held from taking the dumps until they are written, or an older dump could replace a newer one.
static WRITE_LOCK: ProcessLocal<Mutex<()>> = ProcessLocal::new();

/// Writes the dumps of all this rank's groups, and returns the path of the one for `group`.
pub(crate) fn save_dumps(group: &Arc<GroupState>) -> Result<PathBuf> {
    group.check_not_inherited()?;
    let Some(folder) = &group.job.settings.dump_dir else {
        return Err(invalid_config(
            "dumps have nowhere to go; set RANKWISE_DUMP_DIR or Builder::dump_dir",
        ));
    };
    // The registry may have forgotten `group` already, and it matters most, so it goes first.
    let mut groups = GroupRegistry::all_groups_of_rank(&group.job);
    groups.retain(|other| other.info.id != group.info.id);
    groups.insert(0, Arc::clone(group));
    let backend_dumps = backend_dumps(&groups)?;

    let _writing = WRITE_LOCK.get().lock();
    for (group, backend_dump) in groups.iter().zip(backend_dumps) {
        let json = full_dump(group, backend_dump).to_json();
        write_atomically(&folder.join(file_name(&group.info)), json.as_bytes())?;
    }
    let torch_file = folder.join(format!("torch_trace_{}", group.info.job_rank()));
    write_atomically(&torch_file, &torch::pickle(&groups)?)?;
    Ok(folder.join(file_name(&group.info)))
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
fn file_name(group: &GroupInfo) -> String {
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
