//! `RANKWISE_LOG`.

use std::sync::Once;

use rankwise_backend::Result;
use rankwise_store::__private::read_var;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::util::error::invalid_config;

/// Sends logs to stderr if `RANKWISE_LOG` asks for them and the program has no subscriber of its own.
pub fn start_logging() -> Result<()> {
    static INSTALL: Once = Once::new();
    let Some(text) = read_var("RANKWISE_LOG")? else { return Ok(()) };
    let level: LevelFilter = text.parse().map_err(|_| {
        invalid_config(format!(
            "RANKWISE_LOG={text:?} is not one of off, error, warn, info, debug, trace"
        ))
    })?;
    INSTALL.call_once(|| {
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let only_rankwise = Targets::new().with_target("rankwise", level);
        let _ = tracing_subscriber::registry().with(lines).with(only_rankwise).try_init();
    });
    Ok(())
}
