//! Carries log events from the plugin to the host.
//!
//! A plugin links its own copy of `tracing`, which cannot see the application's subscriber. So the
//! plugin installs a subscriber that formats each event and passes it to the host's table. The host
//! then emits it again, under the target `rankwise::plugin`.

use std::fmt::{self, Write};

use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::abi::*;
use super::report::catch_and_log;

/// Invokes a `tracing` macro at a `RANKWISE_LOG_*` level. Those macros need a constant level, so each
/// level has an arm of its own.
macro_rules! at_level {
    ($level:expr, $macro:ident $(, $($rest:tt)*)?) => {
        match $level {
            ..=RANKWISE_LOG_ERROR => tracing::$macro!(target: "rankwise::plugin", Level::ERROR $(, $($rest)*)?),
            RANKWISE_LOG_WARN => tracing::$macro!(target: "rankwise::plugin", Level::WARN $(, $($rest)*)?),
            RANKWISE_LOG_INFO => tracing::$macro!(target: "rankwise::plugin", Level::INFO $(, $($rest)*)?),
            RANKWISE_LOG_DEBUG => tracing::$macro!(target: "rankwise::plugin", Level::DEBUG $(, $($rest)*)?),
            RANKWISE_LOG_TRACE.. => tracing::$macro!(target: "rankwise::plugin", Level::TRACE $(, $($rest)*)?),
        }
    };
}

pub(super) extern "C" fn is_logged(level: u32) -> bool {
    catch_and_log(|| at_level!(level, event_enabled))
}

/// # Safety
/// Both strings follow the borrow rule.
pub(super) unsafe extern "C" fn log(level: u32, source: RankwiseBytes, message: RankwiseBytes) {
    // SAFETY: the source is valid during this call (borrow rule).
    let source = unsafe { source.to_string_lossy() };
    // SAFETY: the message is valid during this call (borrow rule).
    let message = unsafe { message.to_string_lossy() };
    catch_and_log(|| at_level!(level, event, source, "{message}"));
}

/// Sends the plugin's log events to `host`, unless the plugin already has a subscriber.
pub(super) fn forward_logs_to(host: RankwiseHost) {
    let _ = tracing::subscriber::set_global_default(Forwarder(host));
}

/// The plugin's subscriber. It forwards events, and ignores spans.
struct Forwarder(RankwiseHost);

fn level_of(metadata: &Metadata<'_>) -> u32 {
    match *metadata.level() {
        Level::ERROR => RANKWISE_LOG_ERROR,
        Level::WARN => RANKWISE_LOG_WARN,
        Level::INFO => RANKWISE_LOG_INFO,
        Level::DEBUG => RANKWISE_LOG_DEBUG,
        Level::TRACE => RANKWISE_LOG_TRACE,
    }
}

impl Subscriber for Forwarder {
    // The host may change its filter, so `tracing` must ask each time and not cache the answer.
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if metadata.is_span() { Interest::never() } else { Interest::sometimes() }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: the host's table lasts as long as the process, and any thread may use it (thread
        // rule).
        unsafe { (self.0.is_logged)(level_of(metadata)) }
    }

    fn event(&self, event: &Event<'_>) {
        let metadata = event.metadata();
        let mut line = Line::default();
        event.record(&mut line);
        let source = RankwiseBytes::borrowed(metadata.target());
        let message = RankwiseBytes::borrowed(line.0.trim_start());
        // SAFETY: any thread may use the host's table (thread rule), and both strings outlive the call
        // (borrow rule).
        unsafe { (self.0.log)(level_of(metadata), source, message) }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// An event's fields as one line of text, each with a space before it.
#[derive(Default)]
struct Line(String);

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, " {value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}
