//! Every timeout and polling interval of the launcher.

use std::time::Duration;

/// The timeout for the launcher's own client of the store. The server is in the same process, so it
/// only expires on a machine that is badly overloaded.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// After the first rank fails, the others get this long before SIGTERM. That lets them notice the
/// failure and print their own errors, which name the rank at fault.
pub const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// By default, the ranks get this long between SIGTERM or SIGINT and SIGKILL. torchrun gives the same.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

/// A signal to end that comes sooner than this after the first is taken for a copy of it.
pub const REPEATED_SIGNAL_DELAY: Duration = Duration::from_secs(1);

/// If ranks are still running this long after Ctrl-C, the launcher says that it is waiting for them.
pub const WAITING_NOTICE_DELAY: Duration = Duration::from_secs(1);

/// When a rank that had the terminal has died of a signal that a key sends, the launcher waits this long to
/// hear of that signal too. Only then does the rank count as failed.
pub const TERMINAL_SIGNAL_TIMEOUT: Duration = Duration::from_secs(3);

/// How often the launcher reads the job's clock, and so how late it may act on a deadline.
pub const CLOCK_INTERVAL: Duration = Duration::from_millis(50);

/// A longer gap between two of those readings means that the job was stopped.
pub const MAX_CLOCK_GAP: Duration = Duration::from_millis(500);

/// The start of a line is held back this long, so that a line that is written in pieces is usually whole.
pub const PARTIAL_LINE_DELAY: Duration = Duration::from_millis(50);

/// Other ranks' output waits for the end of a partial line until that line is this old.
pub const OPEN_LINE_TIMEOUT: Duration = Duration::from_secs(2);

/// How often a thread that relays output from a silent pipe checks whether the job has ended.
pub const OUTPUT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How often the launcher checks whether the last output is written, at first.
pub const LAST_OUTPUT_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How long an interrupted job waits for its last output to be read.
pub const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a job that has ended waits for the launcher's own notices to be written.
pub const NOTICE_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

// The last output may have to wait for a line that a rank's descendant has left open.
const _: () = assert!(OPEN_LINE_TIMEOUT.as_nanos() < LAST_OUTPUT_TIMEOUT.as_nanos());
