//! Runs the suite of `rankwise check` on the linked backend, with three threads as the ranks.

use rankwise_acme::Acme;
use rankwise_conformance::Suite;

#[test]
fn conforms() {
    let report = Suite::new(Acme).run_threads(3).unwrap();
    assert!(report.is_success(), "{report}");
}
