//! Turns the user's hints into an `ncclConfig_t`.

use std::ffi::{CString, c_int};

use nccl_sys::{NCCL_API_MAGIC, ncclConfig_t};
use rankwise_backend::{Error, ErrorKind, Result};

/// The hints that set a field of the config.
pub const HINT_KEYS: [&str; 4] = ["min_ctas", "max_ctas", "cga_cluster_size", "net_name"];

/// `NCCL_CONFIG_UNDEF_INT`, which leaves a field at NCCL's default.
const UNSET: c_int = c_int::MIN;
/// NCCL's default for `maxCTAs`.
const DEFAULT_MAX_CTAS: c_int = 32;
/// The version code that the config claims, which is that of NCCL 2.18.
const CONFIG_VERSION: u32 = 21800;
/// The size that the config claims. It is larger than that of any known build or fork.
const PADDED_BYTES: usize = 256;

/// The user's hints, checked.
#[derive(Debug)]
pub struct Config {
    min_ctas: c_int,
    max_ctas: c_int,
    cga_cluster_size: c_int,
    net_name: Option<CString>,
}

/// A config that claims to be NCCL 2.18's, followed by zeros.
///
/// NVIDIA's NCCL resets the fields that are newer than the claimed version. NCCLX appends fields of its
/// own, some of them pointers, and reads them whatever the size says. The zeros make those null.
#[repr(C)]
pub struct PaddedConfig {
    config: ncclConfig_t,
    _zeros: [u8; PADDED_BYTES - size_of::<ncclConfig_t>()],
}

impl Config {
    /// Gives `None` if no hint sets a field, because a null config is the safest with every build.
    pub fn from_hints(hints: &[(String, String)]) -> Result<Option<Self>> {
        if !hints.iter().any(|(key, _)| HINT_KEYS.contains(&key.as_str())) {
            return Ok(None);
        }
        let mut config =
            Self { min_ctas: UNSET, max_ctas: UNSET, cga_cluster_size: UNSET, net_name: None };
        for (key, value) in hints {
            let invalid = |expected: &str| {
                let message = format!("the nccl hint {key}={value:?} is not {expected}");
                Error::new(ErrorKind::InvalidConfig, message)
            };
            let parse_at_least = |minimum: c_int, expected: &str| match value.trim().parse() {
                Ok(number) if number >= minimum => Ok(number),
                _ => Err(invalid(expected)),
            };
            match key.as_str() {
                "min_ctas" => config.min_ctas = parse_at_least(1, "a whole number above 0")?,
                "max_ctas" => config.max_ctas = parse_at_least(1, "a whole number above 0")?,
                "cga_cluster_size" => {
                    config.cga_cluster_size = parse_at_least(0, "a whole number")?
                }
                "net_name" => {
                    let name = CString::new(value.trim()).map_err(|_| invalid("a name"))?;
                    config.net_name = Some(name);
                }
                // The group has rejected unknown keys, so this is the PyTorch hint or a variant's own.
                _ => {}
            }
        }
        if config.max_ctas == UNSET && config.min_ctas != UNSET {
            // NCCL rejects a minimum without a maximum.
            config.max_ctas = config.min_ctas.max(DEFAULT_MAX_CTAS);
        }
        if config.min_ctas > config.max_ctas {
            let message = "the nccl hint min_ctas is above max_ctas";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        Ok(Some(config))
    }

    /// The result points into `self`, which must therefore outlive its use.
    pub fn to_raw(&self) -> PaddedConfig {
        // SAFETY: the struct has only integers and raw pointers, for which zeros are valid.
        let mut padded: PaddedConfig = unsafe { std::mem::zeroed() };
        let raw = &mut padded.config;
        raw.size = PADDED_BYTES;
        raw.magic = NCCL_API_MAGIC;
        raw.version = CONFIG_VERSION;
        raw.blocking = UNSET;
        raw.cgaClusterSize = self.cga_cluster_size;
        raw.minCTAs = self.min_ctas;
        raw.maxCTAs = self.max_ctas;
        raw.netName = self.net_name.as_ref().map_or(std::ptr::null(), |name| name.as_ptr());
        raw.splitShare = UNSET;
        // This field is newer than 2.18, but NCCL 2.26 reads it whatever the version says.
        raw.trafficClass = UNSET;
        padded
    }
}
