//! Hints as operators write them, after `--hint` and in `RANKWISE_HINTS`.
//!
//! The variable is a list such as `max_ctas=4,cuda-ipc:staging_mib=64`. A backslash makes the comma or
//! backslash after it part of a value.

use std::fmt;
use std::str::FromStr;

use rankwise_backend::__private::{installed_plugins, linked_backends};
use rankwise_backend::{BackendInfo, Error, Result};
use rankwise_store::__private::read_var;

use crate::util::error::invalid_config;

/// The environment variable that has hints for all of a process's groups.
pub const HINTS_VARIABLE: &str = "RANKWISE_HINTS";

/// `NAME=VALUE` or `BACKEND:NAME=VALUE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hint {
    /// The backend that it is for. Without one, it is for every backend.
    pub backend: Option<String>,
    /// The key that the backend lists.
    pub name: String,
    /// Text that only the backend interprets.
    pub value: String,
}

impl Hint {
    /// The hints in `RANKWISE_HINTS`.
    pub fn from_env() -> Result<Vec<Self>> {
        let text = read_var(HINTS_VARIABLE)?.unwrap_or_default();
        parse_list(&text).map_err(|error| error.context(HINTS_VARIABLE))
    }

    /// Whether a group on `backend` gets this hint.
    pub fn is_for(&self, backend: &BackendInfo) -> bool {
        self.backend.is_none()
            || names_in_stack(backend).iter().any(|name| self.names_backend(name))
    }

    /// Says so if the hint is for a backend that is neither linked nor installed. That is probably a
    /// typing error, but a program can also open a backend by its path or its type.
    pub fn unknown_backend_warning(&self) -> Option<String> {
        let backend = self.backend.as_ref()?;
        if linked_backends().iter().any(|name| self.names_backend(name))
            || installed_plugins().iter().any(|name| self.names_backend(name))
        {
            return None;
        }
        Some(format!(
            "{HINTS_VARIABLE} has {self}, but no backend named {backend:?} is linked or installed"
        ))
    }

    fn names_backend(&self, name: &str) -> bool {
        let normalize = |name: &str| name.to_ascii_lowercase().replace('_', "-");
        self.backend.as_deref().is_some_and(|backend| normalize(backend) == normalize(name))
    }
}

impl FromStr for Hint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let error = || {
            invalid_config(format!(
                "{text:?} is not a hint; write NAME=VALUE or BACKEND:NAME=VALUE"
            ))
        };
        let (key, value) = text.split_once('=').ok_or_else(error)?;
        let (backend, name) = match key.split_once(':') {
            Some((backend, name)) => (Some(backend.trim()), name.trim()),
            None => (None, key.trim()),
        };
        if name.is_empty() || backend == Some("") {
            return Err(error());
        }
        Ok(Self {
            backend: backend.map(String::from),
            name: name.into(),
            value: value.trim().into(),
        })
    }
}

/// Writes the hint as an entry of `RANKWISE_HINTS`.
impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = format!("{}={}", self.name, self.value);
        if let Some(backend) = &self.backend {
            text = format!("{backend}:{text}");
        }
        f.write_str(&text.replace('\\', "\\\\").replace(',', "\\,"))
    }
}

/// The backend's name, and those of the backends under it if it is a layer. Only its version has those,
/// as in `over nccl 2.28.9`.
fn names_in_stack(backend: &BackendInfo) -> Vec<&str> {
    let mut names = vec![&*backend.name];
    let mut words = backend.version.split(' ');
    while words.next() == Some("over") {
        names.extend(words.next());
    }
    names
}

fn parse_list(text: &str) -> Result<Vec<Hint>> {
    let mut entries = Vec::new();
    let mut entry = String::new();
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            ',' => entries.push(std::mem::take(&mut entry)),
            '\\' => {
                entry.push(characters.next_if(|next| matches!(next, ',' | '\\')).unwrap_or('\\'))
            }
            other => entry.push(other),
        }
    }
    entries.push(entry);
    // A script that appends to an empty variable leaves an empty entry.
    entries.retain(|entry| !entry.trim().is_empty());
    let hints: Result<_> = entries.iter().map(|entry| entry.parse()).collect();
    hints.map_err(|error| {
        invalid_config(format!("{}, and \\, for a comma in a value", error.message()))
    })
}

/// Fails unless `backend` lists the hint `name`.
pub fn check_hint(backend: &BackendInfo, name: &str) -> Result<()> {
    if backend.hints.iter().any(|known| known == name) {
        return Ok(());
    }
    let BackendInfo { name: backend, hints, .. } = backend;
    Err(invalid_config(format!("{backend} has no hint {name:?}; it knows {hints:?}")))
}

/// The hints that a group on `backend` gets: those in `RANKWISE_HINTS`, unless `given` has the same
/// name, and then `given`.
pub fn resolve_hints(
    backend: &BackendInfo,
    given: &[(String, String)],
) -> Result<Vec<(String, String)>> {
    for (name, _) in given {
        check_hint(backend, name)?;
    }
    let mut hints = Vec::<(String, String)>::new();
    for hint in Hint::from_env()?.into_iter().filter(|hint| hint.is_for(backend)) {
        check_hint(backend, &hint.name).map_err(|error| explain_unknown(&hint, &error))?;
        hints.retain(|(earlier, _)| *earlier != hint.name);
        if !given.iter().any(|(name, _)| *name == hint.name) {
            hints.push((hint.name, hint.value));
        }
    }
    hints.extend_from_slice(given);
    Ok(hints)
}

fn explain_unknown(hint: &Hint, error: &Error) -> Error {
    let mut message =
        format!("{HINTS_VARIABLE}, which `rankwise run --hint` sets: {}", error.message());
    if hint.backend.is_none() {
        message += &format!("; if it is for another backend, write BACKEND:{hint}");
    }
    invalid_config(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hint(backend: Option<&str>, name: &str, value: &str) -> Hint {
        Hint { backend: backend.map(String::from), name: name.into(), value: value.into() }
    }

    #[test]
    fn lists_read_as_people_type_them() {
        let hints = parse_list(r", a = 007 , nccl:b=x:y=z\,1,c=,d=\n,").unwrap();
        let expected = [
            hint(None, "a", "007"),
            hint(Some("nccl"), "b", "x:y=z,1"),
            hint(None, "c", ""),
            hint(None, "d", r"\n"),
        ];
        assert_eq!(hints, expected);
        for text in ["a", "=1", ":a=1", "nccl:=1", "a=1,2"] {
            assert!(parse_list(text).unwrap_err().message().contains("NAME=VALUE"), "{text}");
        }
    }

    #[test]
    fn any_value_can_be_written_in_a_list() {
        let hints = [hint(Some("x"), "a", r"1,b=2\"), hint(None, "c", r"\,\\")];
        assert_eq!(parse_list(&format!("{},{}", hints[0], hints[1])).unwrap(), hints);
    }
}
