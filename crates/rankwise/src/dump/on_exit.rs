//! Writes the dumps of a rank that exits with a status other than 0, as when `main` returns an error.
//!
//! Its groups have not failed, and are usually dropped by then. So the dump of each group is kept in memory
//! when the rank leaves it.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;

use parking_lot::Mutex;
use rankwise_backend::Result;
use rankwise_util::ProcessLocal;

use super::files::{WRITE_LOCK, file_name, is_file_current, write_json, write_torch_file};
use super::full_dump;
use super::torch::TorchRecords;
use crate::record::GroupDump;
use crate::state::{GroupRegistry, GroupState};
use crate::util::log;

/// A process that makes groups without end keeps the dumps of only this many.
const MAX_KEPT_DUMPS: usize = 64;

/// Oldest first.
static KEPT: ProcessLocal<Mutex<VecDeque<KeptDump>>> = ProcessLocal::new();

struct KeptDump {
    owner: Owner,
    file_name: String,
    is_first_group: bool,
    /// It is `None` if the file is current.
    dump: Option<GroupDump>,
    torch_records: TorchRecords,
}

/// Ranks can be threads, so a process may have several of these.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    folder: PathBuf,
    rank: usize,
}

impl KeptDump {
    fn of(group: &GroupState) -> Option<Self> {
        let folder = group.job.settings.dump_dir.clone()?;
        // The backend's own dump is left out, since its library may be shutting down.
        let dump = if is_file_current(group) { None } else { Some(full_dump(group, None)) };
        Some(Self {
            owner: Owner { folder, rank: group.info.job_rank() },
            file_name: file_name(&group.info),
            is_first_group: group.info.name == group.job.info.name,
            dump,
            torch_records: TorchRecords::of(group),
        })
    }
}

/// Call this when the rank has left `group`.
pub(crate) fn keep_for_exit(group: &GroupState) {
    let Some(dump) = KeptDump::of(group) else { return };
    let mut kept = KEPT.get().lock();
    if kept.len() == MAX_KEPT_DUMPS {
        // A job's first group is often dropped first, and matters most.
        let oldest_derived = kept.iter().position(|kept| !kept.is_first_group);
        kept.remove(oldest_derived.unwrap_or(0));
    }
    kept.push_back(dump);
}

/// Writes the dumps that were kept, and those of the groups that the process is still in.
pub(crate) fn save_dumps_at_exit() {
    let _writing = WRITE_LOCK.get().lock();
    let open_groups = GroupRegistry::all().into_iter().flat_map(|registry| registry.groups());
    let open_dumps: Vec<_> = open_groups.filter_map(|group| KeptDump::of(&group)).collect();
    let kept = std::mem::take(&mut *KEPT.get().lock());

    // A group may have been left between those two steps, and its later dump then replaces the other.
    let mut by_owner = BTreeMap::<Owner, BTreeMap<String, KeptDump>>::new();
    for dump in open_dumps.into_iter().chain(kept) {
        by_owner.entry(dump.owner.clone()).or_default().insert(dump.file_name.clone(), dump);
    }
    for (owner, dumps) in by_owner {
        if let Err(error) = write_dumps(&owner, dumps.into_values().collect()) {
            log::warn(owner.rank, error);
        }
    }
}

fn write_dumps(owner: &Owner, dumps: Vec<KeptDump>) -> Result<()> {
    if dumps.iter().all(|kept| kept.dump.is_none()) {
        return Ok(());
    }
    let mut torch_records = Vec::new();
    for kept in dumps {
        if let Some(dump) = &kept.dump {
            write_json(&owner.folder, &kept.file_name, dump)?;
        }
        torch_records.push(kept.torch_records);
    }
    write_torch_file(&owner.folder, owner.rank, torch_records)
}
