//! `--hint`, which `run`, `bench` and `check` share.

use rankwise::__private::{Hint, check_hint, resolve_hints};
use rankwise::{BackendInfo, Result};

use crate::output::usage_error;

#[derive(Debug, clap::Args)]
#[group(id = "hints")]
pub struct Args {
    /// Pass a tuning hint to the backend, or with BACKEND:NAME=VALUE only to that one; repeatable, and
    /// overrides RANKWISE_HINTS
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_hint)]
    hint: Vec<Hint>,
}

fn parse_hint(text: &str) -> Result<Hint, String> {
    text.parse().map_err(|error: rankwise::Error| error.message().into())
}

impl Args {
    /// The value of `RANKWISE_HINTS` for the ranks of a program, if the flags change it. Of two hints
    /// of one name, the later wins.
    pub fn as_variable(&self) -> Result<Option<String>> {
        if self.hint.is_empty() {
            return Ok(None);
        }
        let entries: Vec<_> =
            Hint::from_env()?.iter().chain(&self.hint).map(Hint::to_string).collect();
        Ok(Some(entries.join(",")))
    }

    /// The hints for a command that runs on `backend` alone. It checks those of the variable too.
    pub fn for_backend(&self, backend: &BackendInfo) -> Result<Vec<(String, String)>> {
        let mut hints = Vec::<(String, String)>::new();
        for hint in &self.hint {
            if !hint.is_for(backend) {
                return Err(usage_error(format!(
                    "--hint {hint} is not for {}; choose its backend with --backend",
                    backend.name
                )));
            }
            check_hint(backend, &hint.name).map_err(|error| error.context("--hint"))?;
            hints.retain(|(earlier, _)| *earlier != hint.name);
            hints.push((hint.name.clone(), hint.value.clone()));
        }
        resolve_hints(backend, &hints)?;
        Ok(hints)
    }
}
