//! The job's secret, and proofs that a peer knows it. A proof is an HMAC-SHA256.
//!
//! Each side of a connection sends a fresh [`Challenge`], and the other answers with a [`Proof`] over it. So
//! the secret never crosses the network, and a recorded answer is of no use later.

use std::{fmt, io};

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// The variable that holds the secret.
pub const SECRET_VARIABLE: &str = "RANKWISE_SECRET";

/// Random bytes that are used once.
pub type Challenge = [u8; 32];
/// An answer that only someone with the secret can give.
pub type Proof = [u8; 32];

/// Returns random bytes from the operating system.
pub fn new_challenge() -> io::Result<Challenge> {
    let mut challenge = Challenge::default();
    getrandom::fill(&mut challenge)?;
    Ok(challenge)
}

/// A key for proofs. The default is the empty one, which anybody knows.
#[derive(Clone, Default)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// A secret of any length.
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    /// The value of [`SECRET_VARIABLE`], unless it is unset or empty.
    pub fn from_env() -> Option<Self> {
        let value = std::env::var_os(SECRET_VARIABLE).filter(|value| !value.is_empty())?;
        Some(Self(value.into_encoded_bytes()))
    }

    /// The proof for `parts`. Begin them with a name for the protocol and the side, so that a proof cannot be
    /// passed off as another.
    pub fn prove(&self, parts: &[&[u8]]) -> Proof {
        self.mac_of(parts).finalize().into_bytes().into()
    }

    /// Whether `proof` is that for `parts`. It takes the same time wherever they differ.
    pub fn verify(&self, parts: &[&[u8]], proof: &[u8]) -> bool {
        self.mac_of(parts).verify_slice(proof).is_ok()
    }

    fn mac_of(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        #[allow(clippy::expect_used, reason = "HMAC takes a key of any length")]
        let mut mac = Hmac::new_from_slice(&self.0).expect("any key");
        for part in parts {
            // The lengths keep two lists with the same bytes apart.
            Mac::update(&mut mac, &(part.len() as u64).to_le_bytes());
            Mac::update(&mut mac, part);
        }
        mac
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_just_its_secret_and_its_parts() {
        let secret = Secret::new(b"right");
        let proof = secret.prove(&[b"ab", b"c"]);
        assert!(secret.verify(&[b"ab", b"c"], &proof));
        assert!(!secret.verify(&[b"a", b"bc"], &proof));
        assert!(!secret.verify(&[b"ab", b"c"], &proof[..16]));
        assert!(!Secret::new(b"wrong").verify(&[b"ab", b"c"], &proof));
    }
}
