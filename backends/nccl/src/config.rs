//! Builds the `ncclConfig_t` of a communicator, for whichever version or fork is loaded.
//!
//! NVIDIA's NCCL resets the fields that are newer than the version that a config claims. Forks put
//! fields of their own, some of them pointers, where NVIDIA later put others, and NCCLX reads those
//! whatever the size says. So a config claims the oldest version that has the fields that it sets, and
//! is followed by zeros.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use nccl_sys::{NCCL_API_MAGIC, ncclConfig_t};
use rankwise_backend::{Init, Result};

use crate::hints::{Hints, joins_pytorch};
use crate::library::{Library, Version};
use crate::settings::switch;

/// `NCCL_CONFIG_UNDEF_INT`, which leaves a field at NCCL's default.
const UNSET: c_int = c_int::MIN;
/// `ncclNvlsHostModeDisable`.
const NVLS_DISABLED: c_int = c_int::MAX;
/// The size that the config claims. It is larger than that of any known build or fork.
const PADDED_BYTES: usize = 256;

/// The settings of one communicator.
#[derive(Debug)]
pub struct Config {
    pub hints: Hints,
    /// Whether the communicator gets an [abort child](crate::handle::CommHandle::abort_child).
    pub has_abort_child: bool,
    name: String,
    is_link: bool,
}

/// An `ncclConfig_t` that is followed by zeros.
#[repr(C)]
pub union PaddedConfig {
    stock: ncclConfig_t,
    ncclx: NcclxConfig,
    zeros: [u8; PADDED_BYTES],
}

/// The start of NCCLX 2.30's `ncclConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct NcclxConfig {
    stock: [u8; 96],
    comm_desc: *const c_char,
    split_group_ranks: *mut c_int,
    split_group_size: c_int,
    fast_init_mode: c_int,
}

impl Config {
    pub fn new(library: &Library, init: &Init<'_>) -> Result<Self> {
        // The child comes from a split, which PyTorch's ranks would not join, and is of use only if it
        // shares its parent's resources.
        let has_abort_child = library.version < Version::GROUPED_ABORT
            && init.size() > 1
            && !joins_pytorch(init)
            && switch("NCCL_COMM_SPLIT_SHARE_RESOURCES") != Some(false);
        let hints = Hints::parse(init)?;
        Ok(Self { hints, has_abort_child, name: init.name.to_owned(), is_link: init.is_link })
    }

    /// The result points into `self`, which must therefore outlive its use.
    ///
    /// It is `None` if there is nothing to set, because a null config is the safest with every build.
    pub fn to_raw(&self, library: &Library) -> Option<PaddedConfig> {
        let version = library.version;
        let is_ncclx = library.is_ncclx();
        // In any other NCCLX, the padding would set fields of unknown meaning to zero.
        let has_known_ncclx_fields = is_ncclx && version.is_release_of(Version::NCCLX_LAYOUT);
        let takes_name = version >= Version::COMM_NAME && (!is_ncclx || has_known_ncclx_fields);
        let has_field_hints = Hints { preconnect: None, ..self.hints.clone() } != Hints::default();
        if !takes_name && !has_field_hints && !self.has_abort_child {
            return None;
        }

        let mut padded = PaddedConfig { zeros: [0; PADDED_BYTES] };
        // SAFETY: the struct has only integers and raw pointers, for which zeros are valid.
        let stock = unsafe { &mut padded.stock };
        self.set_oldest_fields(stock);
        if !takes_name {
            return Some(padded);
        }
        let name = leak_c_string(&self.name);
        set_name(stock, name);
        if has_known_ncclx_fields {
            padded.ncclx.comm_desc = name;
            padded.ncclx.split_group_size = UNSET;
            padded.ncclx.fast_init_mode = UNSET;
        } else if self.is_link && version >= Version::NVLS_HOST_MODE {
            disable_nvls(stock, version);
        }
        Some(padded)
    }

    fn set_oldest_fields(&self, raw: &mut ncclConfig_t) {
        let hints = &self.hints;
        raw.size = PADDED_BYTES;
        raw.magic = NCCL_API_MAGIC;
        raw.version = Version::OLDEST.code();
        raw.blocking = UNSET;
        raw.cgaClusterSize = hints.cga_cluster_size.unwrap_or(UNSET);
        raw.minCTAs = hints.min_ctas.unwrap_or(UNSET);
        raw.maxCTAs = hints.max_ctas.unwrap_or(UNSET);
        raw.netName = hints.net_name.as_ref().map_or(ptr::null(), |name| name.as_ptr());
        raw.splitShare = if self.has_abort_child { 1 } else { UNSET };
        // This field is newer than 2.18, but NCCL 2.26 reads it whatever the version says.
        raw.trafficClass = UNSET;
    }
}

fn set_name(raw: &mut ncclConfig_t, name: *const c_char) {
    raw.version = Version::COMM_NAME.code();
    raw.commName = name;
    raw.collnetEnable = UNSET;
    raw.CTAPolicy = UNSET;
    raw.shrinkShare = UNSET;
    raw.nvlsCTAs = UNSET;
}

/// A communicator with NVLS takes one of an NVSwitch's few multicast groups, which transfers never use.
fn disable_nvls(raw: &mut ncclConfig_t, library_version: Version) {
    // The bindings have no field that is newer than their own version.
    raw.version = library_version.code().min(nccl_sys::NCCL_VERSION_CODE);
    raw.nChannelsPerNetPeer = UNSET;
    raw.nvlinkCentricSched = UNSET;
    raw.graphUsageMode = UNSET;
    raw.numRmaCtx = UNSET;
    raw.maxP2pPeers = UNSET;
    raw.graphStreamOrdering = UNSET;
    raw.launchOrderImplicit = UNSET;
    raw.numRmaSig = UNSET;
    raw.rmaEagerInit = UNSET;
    raw.hostCftMode = UNSET;
    raw.nvlsHostMode = NVLS_DISABLED;
}

/// NCCL keeps the name's pointer, and may use it after `ncclCommDestroy` has returned: the last rank of
/// a process frees the communicators of all.
fn leak_c_string(text: &str) -> *const c_char {
    CString::new(text.replace('\0', "")).unwrap_or_default().into_raw()
}

/// The argument for NCCL, which is null for `None`.
pub fn as_pointer(config: &mut Option<PaddedConfig>) -> *mut ncclConfig_t {
    config.as_mut().map_or(ptr::null_mut(), |padded| ptr::from_mut(padded).cast())
}
