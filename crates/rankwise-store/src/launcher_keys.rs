//! The keys through which `rankwise run` and its ranks exchange news of a failure.

use rankwise_backend::Result;

use crate::store::Store;

/// Holds the ranks at fault, as decimal numbers with a space after each.
const BLAME_KEY: &str = "rankwise-launcher/blamed";

/// The key under which the launcher publishes the exit status of `rank`, once that rank has exited.
pub fn exit_key(rank: usize) -> String {
    format!("rankwise-launcher/ended/{rank}")
}

/// The launcher sets this key when it starts `rank` again, and that process deletes it once it is admitted.
pub fn respawn_key(rank: usize) -> String {
    format!("rankwise-launcher/respawned/{rank}")
}

/// Clears the news of the failure that a respawned `rank` has made good.
pub fn mark_admitted(store: &dyn Store, rank: usize) -> Result<()> {
    for key in [respawn_key(rank), exit_key(rank), BLAME_KEY.to_owned()] {
        store.delete(&key)?;
    }
    Ok(())
}

/// Tells the launcher which ranks caused the latest failure. The launcher cannot work this out from
/// the exits, since the rank at fault is often not the first to exit.
pub fn blame(store: &dyn Store, ranks: &[usize]) -> Result<()> {
    let text: String = ranks.iter().map(|rank| format!("{rank} ")).collect();
    store.set(BLAME_KEY, text.as_bytes())
}

/// The ranks that were last passed to [`blame`]. The list is empty if the store cannot be read.
pub fn blamed(store: &dyn Store) -> Vec<usize> {
    let Ok(Some(bytes)) = store.get(BLAME_KEY) else { return Vec::new() };
    String::from_utf8_lossy(&bytes).split(' ').filter_map(|rank| rank.parse().ok()).collect()
}
