//! Keeps track of the ranks that were started again, as newcomers to their job.

use std::collections::BTreeSet;

use rankwise_backend::Result;
use rankwise_store::__private::respawn_key;
use rankwise_store::Store;

pub struct Respawns {
    /// How many more times a rank may be started again.
    remaining: usize,
    /// The ranks whose new process the job has not admitted yet.
    waiting: BTreeSet<usize>,
}

impl Respawns {
    pub fn new(limit: usize) -> Self {
        Self { remaining: limit, waiting: BTreeSet::new() }
    }

    /// Returns the ranks that were admitted since the last call.
    pub fn take_admitted(&mut self, store: &dyn Store) -> Vec<usize> {
        let is_admitted = |&rank: &usize| matches!(store.get(&respawn_key(rank)), Ok(None));
        let admitted: Vec<_> = self.waiting.iter().copied().filter(is_admitted).collect();
        self.waiting.retain(|rank| !admitted.contains(rank));
        admitted
    }

    pub fn note_exit(&mut self, rank: usize) {
        self.waiting.remove(&rank);
    }

    /// Whether any of the `running` processes could still admit a newcomer.
    pub fn has_members(&self, running: usize) -> bool {
        running > self.waiting.len()
    }

    pub fn has_any_left(&self) -> bool {
        self.remaining > 0
    }

    /// Counts a respawn of `rank`, and calls `start` for it.
    pub fn start(
        &mut self,
        store: &dyn Store,
        rank: usize,
        start: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.remaining -= 1;
        store.set(&respawn_key(rank), b"1")?;
        start()?;
        self.waiting.insert(rank);
        Ok(())
    }
}
