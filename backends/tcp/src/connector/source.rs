//! The tokens of the connector's poll.

use mio::Token;

/// What a socket in the thread's poll belongs to.
#[derive(Clone, Copy)]
pub enum Source {
    /// A launch or a drop has a request.
    Waker,
    /// The listener, or a connection that has yet to prove itself.
    Acceptor,
    /// Any socket of this peer.
    Peer(usize),
}

impl Source {
    pub fn token(self) -> Token {
        match self {
            Self::Waker => Token(0),
            Self::Acceptor => Token(1),
            Self::Peer(rank) => Token(2 + rank),
        }
    }

    pub fn of(token: Token) -> Self {
        match token.0 {
            0 => Self::Waker,
            1 => Self::Acceptor,
            number => Self::Peer(number - 2),
        }
    }
}
