//! What rankwise keeps in the rendezvous store: the names of the keys, and how values are encoded.
//!
//! All ranks of a job run one release, so neither is a stable format. [`WireError`] is the exception,
//! since dumps hold it too.

mod counter;
mod keys;
mod values;

pub(crate) use self::counter::{count_rank, read_count};
pub(crate) use self::keys::{
    ConnectionKeys, GroupKeys, JobKeys, NewcomerKeys, ShrinkKeys, rendezvous_round_key,
};
pub(crate) use self::values::{WireError, decode, encode, propose, read, update, wait, write};
