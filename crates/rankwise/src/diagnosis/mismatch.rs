//! Finds the first call that the ranks disagree about, and shows it as a table.

use std::collections::{BTreeSet, HashMap};

use rankwise_backend::{Error, ErrorKind, RankList};
use rankwise_util::strict_plurality;

use super::{Evidence, RankDump};
use crate::record::{CallDump, Channel, ChannelDump};

/// Columns are padded to this width at most, so that one long entry does not inflate every row.
const MAX_COLUMN_WIDTH: usize = 200;

/// One rank's end of a channel.
struct ChannelEnd<'a> {
    rank: usize,
    calls: &'a ChannelDump,
}

/// The ranks that made one particular call, from one source line.
struct Row<'a> {
    call: &'a CallDump,
    ranks: Vec<usize>,
}

pub(super) fn find_mismatch(evidence: &Evidence<'_>) -> Option<Error> {
    among_collectives(evidence).or_else(|| between_two_ranks(evidence))
}

fn among_collectives(evidence: &Evidence<'_>) -> Option<Error> {
    let mut ends: Vec<_> =
        evidence.group_dumps().filter_map(|dump| end_of(dump, Channel::Collectives)).collect();
    ends.sort_by_key(|end| end.rank);
    let number = first_difference(&ends)?;
    Some(mismatch_error(evidence.group, &format!("operation {number}"), &ends, number))
}

/// The first transfer or uneven part that its sender and its receiver disagree about.
struct PairMismatch<'a> {
    noun: &'static str,
    number: u64,
    /// The sender's, and then the receiver's.
    ends: [ChannelEnd<'a>; 2],
}

impl PairMismatch<'_> {
    fn ranks(&self) -> [usize; 2] {
        [self.ends[0].rank, self.ends[1].rank]
    }
}

fn between_two_ranks(evidence: &Evidence<'_>) -> Option<Error> {
    let pairs = pair_mismatches(evidence);
    let first = pairs.first()?;
    let [sender, receiver] = first.ranks();
    let place = format!("{} {} from rank {sender} to rank {receiver}", first.noun, first.number);
    let error = mismatch_error(evidence.group, &place, &first.ends, first.number);

    // One pair cannot tell which of the two is wrong. But if one rank is in every pair, and disagrees
    // with several peers, then it is that rank.
    let is_in_every_pair = |rank: &usize| pairs.iter().all(|pair| pair.ranks().contains(rank));
    let common: Vec<_> = first.ranks().into_iter().filter(is_in_every_pair).collect();
    let [culprit] = common[..] else { return Some(error) };
    let peers: BTreeSet<_> =
        pairs.iter().flat_map(PairMismatch::ranks).filter(|&rank| rank != culprit).collect();
    let peers = Vec::from_iter(peers);
    let message =
        format!("{}\n  rank {culprit} disagrees with {}", error.message(), RankList(&peers));
    Some(Error::new(ErrorKind::Mismatch, message).with_ranks([culprit]))
}

fn pair_mismatches<'a>(evidence: &'a Evidence<'_>) -> Vec<PairMismatch<'a>> {
    let by_group_rank: HashMap<_, _> =
        evidence.group_dumps().map(|dump| (dump.rank, dump)).collect();
    let mut pairs = Vec::new();
    for sender in evidence.group_dumps() {
        for sent in &sender.channels {
            let (noun, peer) = match sent.channel {
                Channel::SendsTo(peer) => ("transfer", peer),
                Channel::PartsTo(peer) => ("uneven part", peer),
                _ => continue,
            };
            let Some(receiver) = by_group_rank.get(&peer) else { continue };
            let Some(received) = end_of(receiver, sent.channel.other_end(sender.rank)) else {
                continue;
            };
            let ends = [ChannelEnd { rank: sender.job_rank(), calls: sent }, received];
            if let Some(number) = first_difference(&ends) {
                pairs.push(PairMismatch { noun, number, ends });
            }
        }
    }
    pairs
}

fn end_of<'a>(dump: &'a RankDump<'_>, channel: Channel) -> Option<ChannelEnd<'a>> {
    Some(ChannelEnd { rank: dump.job_rank(), calls: dump.channel(channel)? })
}

/// The lowest call number at which two ends have different fingerprints.
fn first_difference(ends: &[ChannelEnd<'_>]) -> Option<u64> {
    let mut first_seen = HashMap::new();
    let mut differences = Vec::new();
    for end in ends {
        for number in end.calls.first_number()..=end.calls.count {
            let Some(call) = end.calls.call(number) else { continue };
            let expected = *first_seen.entry(number).or_insert(&call.fingerprint);
            if *expected != call.fingerprint {
                differences.push(number);
                break;
            }
        }
    }
    differences.into_iter().min()
}

fn mismatch_error(group: &str, place: &str, ends: &[ChannelEnd<'_>], number: u64) -> Error {
    let mut rows: Vec<Row<'_>> = Vec::new();
    let mut votes = Vec::new();
    for end in ends {
        let Some(call) = end.calls.call(number) else { continue };
        votes.push(&call.fingerprint);
        match rows.iter_mut().find(|row| row.call == call) {
            Some(row) => row.ranks.push(end.rank),
            None => rows.push(Row { call, ranks: vec![end.rank] }),
        }
    }
    // The most common call is taken to be right. In a tie, no rank is cleared.
    let right_call = strict_plurality(&votes).copied();
    let wrong_rows = rows.iter().filter(|row| Some(&row.call.fingerprint) != right_call);
    let at_fault = wrong_rows.flat_map(|row| row.ranks.iter().copied());
    let message = format!("ranks disagree at {place} of group {group:?}:{}", table(&rows));
    Error::new(ErrorKind::Mismatch, message).with_ranks(at_fault)
}

fn table(rows: &[Row<'_>]) -> String {
    // The second space lines the numbers after "rank" up with those after "ranks".
    let name = |row: &Row<'_>| RankList(&row.ranks).to_string().replace("rank ", "rank  ");
    let name_width = column_width(rows.iter().map(|row| name(row).len()));
    let call_width = column_width(rows.iter().map(|row| row.call.call.len()));
    let mut text = String::new();
    for row in rows {
        let CallDump { call, site, .. } = row.call;
        text += &format!("\n  {:name_width$}  {call:call_width$}  at {site}", name(row));
    }
    // A colon marks a step of a composite call or a single part, whose count is the whole story.
    let is_whole_uneven_call = |call: &str| call.contains("_uneven") && !call.contains(':');
    let first_call = rows.first().map_or("", |row| &row.call.call);
    // The counts are to blame only if nothing else on the lines differs.
    let only_counts_differ = rows.iter().all(|row| {
        is_whole_uneven_call(&row.call.call)
            && without_count(&row.call.call) == without_count(first_call)
    });
    let calls_look_alike = rows.iter().all(|row| row.call.call == first_call);
    // Only the name of an extension's call has a dot.
    let is_extension = first_call.split(' ').next().is_some_and(|name| name.contains('.'));
    if rows.iter().any(|row| allocations_in(&row.call.call) != allocations_in(first_call)) {
        text += "\n  on this backend all ranks must pass buffers from the same call of alloc, or none may";
    } else if only_counts_differ && !is_extension {
        text += "\n  each line shows that rank's own count; all must pass the same list of counts";
    } else if calls_look_alike && is_extension {
        text += "\n  the ranks give this call of an extension different arguments or outputs";
    } else if calls_look_alike && first_call.ends_with('"') {
        text += "\n  the label is a checked one on only some of these ranks";
    }
    text
}

/// A call's text without its count, which is in the first brackets.
fn without_count(call: &str) -> Option<String> {
    let (before, rest) = call.split_once('[')?;
    let (_, after) = rest.split_once(']')?;
    Some(format!("{before}{after}"))
}

/// The end of a call's text that says which registered memory it has.
fn allocations_in(call: &str) -> Option<&str> {
    call.split_once(" from alloc ").map(|(_, allocations)| allocations)
}

fn column_width(lengths: impl Iterator<Item = usize>) -> usize {
    lengths.max().unwrap_or(0).min(MAX_COLUMN_WIDTH)
}
