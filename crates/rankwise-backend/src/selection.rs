//! The string by which users select a backend: `NAME`, `PATH`, `NAME:LIBRARY` or `PATH:LIBRARY`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Error, ErrorKind, Result};

/// The environment variable that selects a backend when the program names none.
pub(crate) const BACKEND_VARIABLE: &str = "RANKWISE_BACKEND";

/// What `RANKWISE_BACKEND` selects, unless it is unset or blank.
pub fn selected_backend() -> Option<OsString> {
    std::env::var_os(BACKEND_VARIABLE).filter(|value| !value.as_bytes().trim_ascii().is_empty())
}

/// A selection string, divided at its colon and trimmed.
pub(crate) struct Selection<'a> {
    /// A backend's name, or a plugin's path.
    pub backend: &'a OsStr,
    /// The part after the colon, which is passed to the backend's `open`.
    pub library: Option<&'a OsStr>,
}

impl<'a> Selection<'a> {
    pub fn parse(text: &'a OsStr) -> Result<Self> {
        let bytes = text.as_bytes().trim_ascii();
        let selection = match separator_position(bytes) {
            Some(colon) => Self {
                backend: OsStr::from_bytes(bytes[..colon].trim_ascii()),
                library: Some(OsStr::from_bytes(bytes[colon + 1..].trim_ascii())),
            },
            None => Self { backend: OsStr::from_bytes(bytes), library: None },
        };
        if selection.backend.is_empty() {
            let message = format!("{text:?} names no backend; write one, such as shm");
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        if selection.library.is_some_and(OsStr::is_empty) {
            let message = format!(
                "backend {text:?} has no library after its colon; write {:?} alone",
                selection.backend
            );
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        Ok(selection)
    }

    /// Whether [`backend`](Self::backend) is a plugin's path and not a name.
    pub fn is_path(&self) -> bool {
        self.backend.as_bytes().contains(&b'/')
    }
}

/// The position of the colon that separates the backend from its library.
fn separator_position(text: &[u8]) -> Option<usize> {
    let colon = text.iter().position(|&byte| byte == b':')?;
    // A plugin's path may itself contain a colon. It does if the whole string names a file.
    let starts_as_path = text[..colon].contains(&b'/');
    if starts_as_path && Path::new(OsStr::from_bytes(text)).is_file() {
        return None;
    }
    Some(colon)
}
