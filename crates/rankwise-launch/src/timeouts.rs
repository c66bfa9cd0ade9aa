//! Every timeout and polling interval of the launcher.

use std::time::Duration;

/// The timeout for the launcher's own client of the store. The server is in the same process, so it
/// only expires on a machine that is badly overloaded.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// After the first rank fails, the others get this long before SIGTERM. That lets them notice the
/// failure and print their own errors, which name the rank at fault.
pub const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// After SIGTERM or SIGINT, the ranks get this long to clean up before SIGKILL.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// How often a thread that relays output from a silent pipe checks whether the job has ended.
pub const OUTPUT_POLL_INTERVAL: Duration = Duration::from_millis(100);
