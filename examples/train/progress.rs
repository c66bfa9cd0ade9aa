//! A progress bar on a terminal, and a line for each quarter elsewhere.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// It holds no bar on the ranks that show nothing.
pub struct Progress(Option<ProgressBar>);

impl Progress {
    pub fn new(phase: &'static str, total: usize, is_shown: bool) -> Self {
        let style = ProgressStyle::with_template("{msg:10} {wide_bar} {percent:>3}% {eta:>4}");
        let bar = ProgressBar::new(total as u64)
            .with_message(phase)
            .with_finish(ProgressFinish::AndLeave);
        if !is_shown {
            return Self(None);
        }
        Self(Some(bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))))
    }

    pub fn advance(&self, amount: usize) {
        let Some(bar) = &self.0 else { return };
        let quarters = || 4 * bar.position() / bar.length().unwrap_or(1).max(1);
        let before = quarters();
        bar.inc(amount as u64);
        if bar.is_hidden() && quarters() > before {
            eprintln!("{:10} {:>3}%", bar.message(), 25 * quarters());
        }
    }
}
