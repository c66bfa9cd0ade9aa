//! Takes dumps of live groups, and writes them to files or to the store.

mod departure_record;
mod files;
mod rank_report;
mod snapshot;
mod torch;

pub(crate) use self::departure_record::DepartureRecord;
pub(crate) use self::files::save_dumps;
pub(crate) use self::rank_report::{Detail, RankReport};
pub(crate) use self::snapshot::full_dump;
