//! A job's settings, from the builder and the `RANKWISE_*` variables.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rankwise_backend::Result;
use rankwise_store::__private::{parse_duration, read_var};

use super::timeouts::{DEFAULT_HEARTBEAT_TIMEOUT, DEFAULT_TIMEOUT, MIN_HEARTBEAT_TIMEOUT};
use super::{InterruptCheck, PollRate};
use crate::util::error::invalid_config;

/// What a builder was told. Each value overrides an environment variable.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overrides {
    pub timeout: Option<Duration>,
    pub heartbeat_timeout: Option<Duration>,
    pub strict: Option<bool>,
    pub check_nan: Option<bool>,
    pub dump_dir: Option<PathBuf>,
    pub interrupt: InterruptCheck,
}

/// The values in force. [`Builder`](crate::Builder) documents them.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub timeout: Duration,
    pub heartbeat_timeout: Duration,
    pub poll_rate: PollRate,
    pub strict: bool,
    pub check_nan: bool,
    pub dump_dir: Option<PathBuf>,
    pub interrupt: InterruptCheck,
}

impl Settings {
    /// The same settings, for a job of `ranks` ranks.
    pub fn for_size(&self, ranks: usize) -> Self {
        Self { poll_rate: PollRate::new(ranks, self.heartbeat_timeout), ..self.clone() }
    }
}

impl Overrides {
    /// Fills the gaps from the environment and the defaults, for a job of `ranks` ranks.
    pub fn resolve(&self, ranks: usize) -> Result<Settings> {
        let heartbeat_timeout = duration(self.heartbeat_timeout, "RANKWISE_HEARTBEAT_TIMEOUT")?
            .unwrap_or(DEFAULT_HEARTBEAT_TIMEOUT);
        if heartbeat_timeout < MIN_HEARTBEAT_TIMEOUT {
            return Err(invalid_config(format!(
                "a heartbeat timeout (RANKWISE_HEARTBEAT_TIMEOUT) of {heartbeat_timeout:?} would \
                 raise false alarms; give at least {MIN_HEARTBEAT_TIMEOUT:?}"
            )));
        }
        let dump_dir = self.dump_dir.clone().or_else(|| path_variable("RANKWISE_DUMP_DIR"));
        Ok(Settings {
            timeout: duration(self.timeout, "RANKWISE_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT),
            heartbeat_timeout,
            poll_rate: PollRate::new(ranks, heartbeat_timeout),
            strict: switch(self.strict, "RANKWISE_STRICT")?,
            check_nan: switch(self.check_nan, "RANKWISE_CHECK_NAN")?,
            dump_dir: dump_dir.as_deref().map(create_dump_dir).transpose()?,
            interrupt: self.interrupt.clone(),
        })
    }
}

/// Reads the settings from the environment exactly as a job would, and returns the first mistake.
pub fn check_settings() -> Result<()> {
    Overrides::default().resolve(1).map(drop)
}

fn duration(given: Option<Duration>, variable: &str) -> Result<Option<Duration>> {
    if given.is_some() {
        return Ok(given);
    }
    let Some(text) = read_var(variable)? else { return Ok(None) };
    parse_duration(&text).map(Some).map_err(|error| error.context(variable))
}

fn switch(given: Option<bool>, variable: &str) -> Result<bool> {
    if let Some(given) = given {
        return Ok(given);
    }
    match read_var(variable)?.unwrap_or_default().to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "" | "0" | "false" | "off" | "no" => Ok(false),
        other => {
            Err(invalid_config(format!("{variable}={other:?} is neither on nor off; write 1 or 0")))
        }
    }
}

/// Unlike other variables, a path need not be UTF-8.
fn path_variable(variable: &str) -> Option<PathBuf> {
    let mut value = std::env::var_os(variable)?;
    if let Some(text) = value.to_str() {
        value = text.trim().into();
    }
    if value.is_empty() { None } else { Some(value.into()) }
}

/// Makes the folder at start-up. After a failure it would be too late to say that it is unusable.
fn create_dump_dir(folder: &Path) -> Result<PathBuf> {
    std::fs::create_dir_all(folder).and_then(|()| folder.canonicalize()).map_err(|cause| {
        let cause = if folder.is_file() { "it is not a folder".into() } else { cause.to_string() };
        let folder = folder.display();
        invalid_config(format!("cannot use {folder} for dumps (RANKWISE_DUMP_DIR): {cause}"))
    })
}
