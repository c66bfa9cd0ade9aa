//! Takes dumps of live groups, and writes them to files or to the store.

mod departure_record;
mod files;
mod on_exit;
mod on_failure;
mod rank_report;
mod snapshot;
mod torch;

pub(crate) use self::departure_record::DepartureRecord;
pub(crate) use self::files::save_dumps;
pub(crate) use self::on_exit::{keep_for_exit, save_dumps_at_exit};
pub(crate) use self::on_failure::{start_failure_dumps, wait_for_failure_dumps};
pub(crate) use self::rank_report::{CollectedReports, Detail, RankReport};
pub(crate) use self::snapshot::full_dump;
