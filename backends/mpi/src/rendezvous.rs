//! Finds out through the store which MPI processes a new communicator has.
//!
//! A group's ranks need not be those of `MPI_COMM_WORLD`. So each member publishes its world rank, and
//! rank 0 collects them into one list, with a tag for `MPI_Comm_create_group` in front. Every other
//! member then makes two requests to the store, whatever the group's size.

use std::collections::HashSet;
use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rankwise_backend::{Error, ErrorKind, Init, Result};

use crate::library::library_version;
use crate::world::World;

/// The key of rank 0's list, whose numbers are little-endian ints.
const LIST_KEY: &str = "list";

fn world_rank_key(rank: usize) -> String {
    format!("process/{rank}")
}

/// The arguments of `MPI_Comm_create_group`, on which all members agree.
#[derive(Clone)]
pub struct Membership {
    pub tag: c_int,
    /// Each member's rank in `MPI_COMM_WORLD`. They are distinct, and all within the world.
    pub world_ranks: Vec<c_int>,
}

pub fn exchange_membership(init: &Init<'_>, world: World) -> Result<Membership> {
    init.store.set(&world_rank_key(init.rank), &world.rank.to_le_bytes())?;
    if init.rank == 0 {
        let mut list = next_tag(world).to_le_bytes().to_vec();
        for rank in 0..init.size() {
            list.extend(init.store.wait(&world_rank_key(rank))?);
        }
        init.store.set(LIST_KEY, &list)?;
    }
    let list = init.store.wait(LIST_KEY)?;
    let (words, _remainder) = list.as_chunks();
    let numbers: Vec<_> = words.iter().copied().map(c_int::from_le_bytes).collect();
    if let Some((&tag, world_ranks)) = numbers.split_first()
        && world_ranks.len() == init.size()
        && are_distinct_ranks_of(world, world_ranks)
    {
        return Ok(Membership { tag, world_ranks: world_ranks.to_vec() });
    }
    // Processes that were started by the wrong launcher each become rank 0 of a world of one.
    let message = format!(
        "the {} ranks are not as many processes of one MPI job (this one's has {}); start \
         them with the mpirun of {}, or with srun and the --mpi option that fits it \
         (pmix for Open MPI, pmi2 for MPICH)",
        init.size(),
        world.size,
        library_version()
    );
    Err(Error::new(ErrorKind::InvalidConfig, message))
}

/// Picks a tag, since communicators that are made at the same time need different ones. Each process
/// has an equal range of the tags, and cycles through it.
fn next_tag(world: World) -> c_int {
    static TAGS_TAKEN: AtomicU32 = AtomicU32::new(0);
    let tags_per_process = (world.tag_upper_bound / world.size).max(1);
    let index = (TAGS_TAKEN.fetch_add(1, Relaxed) % tags_per_process as u32) as c_int;
    (world.rank * tags_per_process + index) % world.tag_upper_bound
}

fn are_distinct_ranks_of(world: World, ranks: &[c_int]) -> bool {
    let distinct: HashSet<_> = ranks.iter().collect();
    distinct.len() == ranks.len() && ranks.iter().all(|rank| (0..world.size).contains(rank))
}
