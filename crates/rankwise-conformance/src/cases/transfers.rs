//! Cases for sends, receives, batches, byte strings and links.

use rankwise::{DeviceBuffer, RecvFrom, SendTo};

use super::case::Case;
use super::checks::check_buffer;
use crate::context::Context;
use crate::failure::{CaseResult, ensure};

/// A message of this many elements is more than any backend is likely to buffer, so its send really
/// waits for the receive.
const LONG_LEN: usize = 2 << 20;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("send/first_call", 2, first_call),
        Case::new("send/in_order", 2, in_order),
        Case::new("batch/to_self", 1, to_self),
        Case::new("batch/all_pairs", 2, all_pairs),
        Case::new("bytes/collectives", 1, byte_collectives),
        Case::new("bytes/transfers", 2, byte_transfers),
        Case::new("link/both_send_first", 2, both_send_first),
        Case::new("link/ring", 3, ring),
    ]
}

/// Data that differs by sender, receiver and index, so that a misrouted message is noticed.
fn message(from: usize, to: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 4096 + from * 64 + to + 1) as u32).collect()
}

fn recv_buffer(context: &Context, len: usize) -> CaseResult<DeviceBuffer> {
    context.upload(&vec![0_u32; len])
}

/// A transfer must work as a group's first call, and without any help from the other ranks.
fn first_call(context: &Context) -> CaseResult {
    let group = context.fresh_group()?;
    let last = group.size() - 1;
    if group.rank() == last {
        group.send(&context.upload(&message(last, 0, 100))?, 0)?;
    } else if group.rank() == 0 {
        let mut buffer = recv_buffer(context, 100)?;
        group.recv(&mut buffer, last)?;
        check_buffer("the first receive", &buffer, &message(last, 0, 100))?;
    }
    group.synchronize()?;
    context.store_barrier()
}

fn in_order(context: &Context) -> CaseResult {
    let group = context.group()?;
    for (number, len) in [3, 3, 0, 100_001, 1, 3].into_iter().enumerate() {
        let data = message(number, 1, len);
        let is_started = number % 2 == 0;
        match group.rank() {
            0 if is_started => drop(group.start().send(context.upload(&data)?, 1)?),
            0 => group.send(&context.upload(&data)?, 1)?,
            1 => {
                let buffer = group.start().recv(recv_buffer(context, len)?, 0)?.wait()?;
                check_buffer(&format!("message {number}"), &buffer, &data)?;
            }
            _ => {}
        }
    }
    Ok(group.synchronize()?)
}

fn to_self(context: &Context) -> CaseResult {
    let group = context.group()?;
    let me = group.rank();
    let floats = [1.5_f64, -2.0];
    let mut first = recv_buffer(context, 7)?;
    let mut second = context.upload(&[0.0_f64; 2])?;
    group.batch((
        RecvFrom(&mut first, me),
        SendTo(context.upload(&message(me, me, 7))?, me),
        SendTo(context.upload(&floats)?, me),
        RecvFrom(&mut second, me),
    ))?;
    check_buffer("the first message to self", &first, &message(me, me, 7))?;
    check_buffer("the second message to self", &second, &floats)
}

/// All sends are listed before any receive, two to each peer.
fn all_pairs(context: &Context) -> CaseResult {
    let group = context.group()?;
    let me = group.rank();
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for len in [LONG_LEN / group.size(), 5] {
        for peer in 0..group.size() {
            sends.push(SendTo(context.upload(&message(me, peer, len))?, peer));
            receives.push(RecvFrom(recv_buffer(context, len)?, peer));
        }
    }
    let (_, receives) = group.start().batch((sends, receives))?.wait()?;
    for RecvFrom(buffer, peer) in &receives {
        let expected = message(*peer, me, buffer.len());
        check_buffer(&format!("the message from rank {peer}"), buffer, &expected)?;
    }
    Ok(())
}

/// A byte string whose length depends on `rank`. Rank 0's is empty.
fn bytes_of(rank: usize) -> Vec<u8> {
    format!("rank {rank} ").repeat(rank * 3001).into_bytes()
}

fn byte_collectives(context: &Context) -> CaseResult {
    let group = context.group()?;
    let expected: Vec<_> = (0..group.size()).map(bytes_of).collect();
    let gathered = group.all_gather_bytes(&bytes_of(group.rank()))?;
    ensure!(gathered == expected, "all_gather_bytes is wrong");
    for root in [0, group.size() - 1] {
        let bytes = group.broadcast_bytes(&bytes_of(group.rank()), root)?;
        ensure!(bytes == expected[root], "broadcast_bytes from rank {root} is wrong");
    }
    Ok(())
}

fn byte_transfers(context: &Context) -> CaseResult {
    let group = context.group()?;
    for bytes in [bytes_of(5), Vec::new(), bytes_of(1)] {
        match group.rank() {
            0 => {
                let received = group.recv_bytes(1)?;
                ensure!(received == bytes, "recv_bytes is wrong");
            }
            1 => group.send_bytes(&bytes, 0)?,
            _ => {}
        }
    }
    Ok(())
}

/// Ranks 0 and 1 both send before they receive, which must not deadlock on a link. The other ranks
/// take no part.
fn both_send_first(context: &Context) -> CaseResult {
    let group = context.fresh_group()?;
    let me = group.rank();
    if me < 2 {
        let peer = 1 - me;
        let link = group.link(peer)?;
        link.send(&context.upload(&message(me, peer, LONG_LEN))?)?;
        let second = link.start().send(context.upload(&message(me, peer, 9))?)?;
        let mut buffer = recv_buffer(context, LONG_LEN)?;
        group.link(peer)?.recv(&mut buffer)?;
        check_buffer("the first message", &buffer, &message(peer, me, LONG_LEN))?;
        let buffer = link.start().recv(recv_buffer(context, 9)?)?.wait()?;
        check_buffer("the second message", &buffer, &message(peer, me, 9))?;
        second.wait()?;
        link.synchronize()?;

        // Only a link that is connected and idle asks the backend whether the receive is posted.
        link.send(&context.upload(&message(me, peer, LONG_LEN))?)?;
        let mut buffer = recv_buffer(context, LONG_LEN)?;
        link.recv(&mut buffer)?;
        check_buffer("the third message", &buffer, &message(peer, me, LONG_LEN))?;
        link.synchronize()?;
    }
    context.store_barrier()
}

/// Each rank sends before its neighbour has created its end of the link.
fn ring(context: &Context) -> CaseResult {
    let group = context.fresh_group()?;
    let me = group.rank();
    let size = group.size();
    let next = (me + 1) % size;
    let previous = (me + size - 1) % size;
    for len in [LONG_LEN, 1] {
        group.link(next)?.send(&context.upload(&message(me, next, len))?)?;
        let mut buffer = recv_buffer(context, len)?;
        group.link(previous)?.recv(&mut buffer)?;
        check_buffer("the neighbour's message", &buffer, &message(previous, me, len))?;
    }
    Ok(())
}
