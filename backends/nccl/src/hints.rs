//! The user's hints, checked.

use std::ffi::{CString, c_int};

use rankwise_backend::{Error, ErrorKind, Init, PYTORCH_HINT, Result};

pub const HINT_KEYS: [&str; 6] =
    ["min_ctas", "max_ctas", "cga_cluster_size", "net_name", "link_max_ctas", "preconnect"];

/// NCCL's default for `maxCTAs`.
const DEFAULT_MAX_CTAS: c_int = 32;
/// Each CTA has a channel, whose buffers take most of a link's GPU memory.
const DEFAULT_LINK_MAX_CTAS: c_int = 2;

/// What to connect while a communicator is made, and not at its first use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preconnect {
    Collectives,
    /// Also the transfers between each pair of ranks.
    All,
}

/// The hints for one communicator. `None` leaves a setting to NCCL.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints {
    pub min_ctas: Option<c_int>,
    pub max_ctas: Option<c_int>,
    pub cga_cluster_size: Option<c_int>,
    pub net_name: Option<CString>,
    pub preconnect: Option<Preconnect>,
}

impl Hints {
    pub fn parse(init: &Init<'_>) -> Result<Self> {
        let mut hints = Self::default();
        let mut link_max_ctas = None;
        for (key, value) in init.hints {
            let invalid = |expected: &str| {
                invalid_config(format!("the nccl hint {key}={value:?} is not {expected}"))
            };
            let parse_at_least = |minimum: c_int, expected: &str| match value.trim().parse() {
                Ok(number) if number >= minimum => Ok(Some(number)),
                _ => Err(invalid(expected)),
            };
            match key.as_str() {
                "min_ctas" => hints.min_ctas = parse_at_least(1, "a whole number above 0")?,
                "max_ctas" => hints.max_ctas = parse_at_least(1, "a whole number above 0")?,
                "link_max_ctas" => link_max_ctas = parse_at_least(1, "a whole number above 0")?,
                "cga_cluster_size" => hints.cga_cluster_size = parse_at_least(0, "a whole number")?,
                "net_name" => {
                    let name = CString::new(value.trim()).map_err(|_| invalid("a name"))?;
                    hints.net_name = Some(name);
                }
                "preconnect" => {
                    hints.preconnect = match value.trim() {
                        "collectives" => Some(Preconnect::Collectives),
                        "all" => Some(Preconnect::All),
                        _ => return Err(invalid("collectives or all")),
                    }
                }
                // The group has rejected unknown keys, so this is the PyTorch hint or a variant's own.
                _ => {}
            }
        }
        if let Some(min_ctas) = hints.min_ctas
            && hints.max_ctas.is_some_and(|max_ctas| min_ctas > max_ctas)
        {
            return Err(invalid_config("the nccl hint min_ctas is above max_ctas"));
        }
        if hints.preconnect.is_some() && joins_pytorch(init) {
            return Err(invalid_config(
                "PyTorch's ranks cannot take part in the nccl hint preconnect; leave it out, and \
                 set NCCL_RUNTIME_CONNECT=0 on all ranks",
            ));
        }
        if init.is_link {
            hints.adapt_to_link(link_max_ctas);
        } else if let Some(min_ctas) = hints.min_ctas {
            // NCCL rejects a minimum without a maximum.
            hints.max_ctas.get_or_insert(min_ctas.max(DEFAULT_MAX_CTAS));
        }
        Ok(hints)
    }

    fn adapt_to_link(&mut self, link_max_ctas: Option<c_int>) {
        // Without a hint of its own, a link is as small as the group's bounds allow.
        let smallest = DEFAULT_LINK_MAX_CTAS
            .max(self.min_ctas.unwrap_or(1))
            .min(self.max_ctas.unwrap_or(c_int::MAX));
        let max_ctas = link_max_ctas.unwrap_or(smallest);
        self.max_ctas = Some(max_ctas);
        self.min_ctas = self.min_ctas.map(|min_ctas| min_ctas.min(max_ctas));
        // A link connects on a thread of its own.
        self.preconnect = None;
    }
}

pub fn joins_pytorch(init: &Init<'_>) -> bool {
    init.hints.iter().any(|(key, _)| key == PYTORCH_HINT)
}

fn invalid_config(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message.into())
}
