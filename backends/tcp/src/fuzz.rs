//! Feeds arbitrary bytes to everything that reads from the network or the store.

use std::io::{self, Read, Write};

use rankwise_util::secret::Secret;

use crate::handshake::{Answering, Calling, Credentials};
use crate::wire::{Caller, CloseReason, PublishedAddress, Purpose};

/// A stand-in for a socket, on which the bytes arrive a few at a time.
struct Trickle<'a> {
    bytes: &'a [u8],
    burst_len: usize,
    is_paused: bool,
}

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.is_paused = !self.is_paused;
        if self.is_paused {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        (&mut self.bytes).take(self.burst_len as u64).read(buffer)
    }
}

impl Write for Trickle<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Panics if `input` passes a handshake, or is read as something that it does not say.
pub fn fuzz(input: &[u8]) {
    let Some((&first, bytes)) = input.split_first() else { return };
    if let Some(published) = PublishedAddress::decode(bytes) {
        assert_eq!(published.encode(), bytes);
    }
    if let Some(CloseReason::Aborted { rank } | CloseReason::Lost { rank }) =
        CloseReason::decode(bytes, 3)
    {
        assert!(rank < 3);
    }

    let credentials = Credentials { token: [7; 32], secret: Secret::default() };
    let trickle = || Trickle { bytes, burst_len: usize::from(first) + 1, is_paused: false };
    let mut stream = trickle();
    if let Ok(mut answering) = Answering::begin(&mut stream) {
        while let Ok(caller) = answering.advance(&mut stream, &credentials) {
            assert_eq!(caller, None);
        }
    }
    let mut stream = trickle();
    let mut calling = Calling::new(Caller { rank: 1, purpose: Purpose::Control });
    while let Ok(is_admitted) = calling.advance(&mut stream, &credentials) {
        assert!(!is_admitted);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Greeting;

    #[test]
    fn no_prefix_of_well_formed_messages_passes_a_handshake() {
        let caller = Caller { rank: 1, purpose: Purpose::Data };
        for start in [caller.encode(), Greeting { challenge: [1; 32] }.encode()] {
            let input = [&[5][..], &start, &[0; 128]].concat();
            (0..input.len()).for_each(|len| fuzz(&input[..len]));
        }
    }
}
