//! The wire format of PyTorch's `TCPStore`.
//!
//! A request is an opcode and its arguments, with no frame around it. Integers are in the host's
//! byte order, and a blob is a `u64` length and that many bytes. A reply has no opcode, so the client
//! relies on replies coming in the order of its requests.

/// The argument of `Validate`, which is the first request on every connection.
pub const MAGIC: u32 = 0x3C85_F7CE;
pub const MAX_KEY_BYTES: usize = 8 << 10;
pub const MAX_VALUE_BYTES: usize = 8 << 20;
const MAX_KEYS_PER_REQUEST: usize = 128 << 10;
const MAX_REQUEST_BYTES: usize = 3 * MAX_VALUE_BYTES;

/// The reply to a check or a wait whose keys are all there.
pub const READY: u8 = 0;
/// The reply to a check of which some key is missing.
pub const NOT_READY: u8 = 1;
/// The reply to `CancelWait`.
pub const WAIT_CANCELLED: u8 = 1;

type Bytes<'a> = &'a [u8];

#[derive(Debug, PartialEq, Eq)]
pub enum ParseError {
    /// More bytes may complete the request.
    Incomplete,
    /// The request is invalid whatever follows. The text says what the client sent.
    Invalid(&'static str),
}

/// Defines `Request` with its parser and its writer, from one line for each opcode.
///
/// An argument is written `name: encoding -> type`, where `encoding` names the methods of [`Reader`]
/// and [`Writer`] that handle it.
macro_rules! requests {
    ($($opcode:literal $name:ident($($field:ident: $encoding:ident -> $ty:ty),*);)*) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Request<'a> {
            $($name { $($field: $ty),* },)*
        }

        impl<'a> Request<'a> {
            /// Reads the request at the start of `bytes`, and returns it with its length.
            pub fn parse(bytes: &'a [u8]) -> Result<(Self, usize), ParseError> {
                let mut reader = Reader { bytes, position: 0 };
                let request = match reader.take(1)?[0] {
                    $($opcode => Self::$name { $($field: reader.$encoding()?),* },)*
                    _ => return Err(ParseError::Invalid("an unknown opcode")),
                };
                Ok((request, reader.position))
            }

            pub fn write(&self, out: &mut Writer) {
                match self {
                    $(Self::$name { $($field),* } => {
                        out.byte($opcode);
                        $(out.$encoding($field);)*
                    })*
                }
            }
        }
    };
}

requests! {
    0 Validate(magic: uint32 -> u32);
    1 Set(key: key -> Bytes<'a>, value: blob -> Bytes<'a>);
    2 CompareSet(key: key -> Bytes<'a>, expected: blob -> Bytes<'a>, desired: blob -> Bytes<'a>);
    3 Get(key: key -> Bytes<'a>);
    4 Add(key: key -> Bytes<'a>, amount: int64 -> i64);
    5 Check(keys: keys -> Vec<Bytes<'a>>);
    6 Wait(keys: keys -> Vec<Bytes<'a>>);
    7 CountKeys();
    8 Delete(key: key -> Bytes<'a>);
    9 Append(key: key -> Bytes<'a>, value: blob -> Bytes<'a>);
    10 MultiGet(keys: keys -> Vec<Bytes<'a>>);
    11 MultiSet(pairs: pairs -> Vec<(Bytes<'a>, Bytes<'a>)>);
    12 CancelWait();
    13 Ping(nonce: uint32 -> u32);
    14 QueuePush(key: key -> Bytes<'a>, value: blob -> Bytes<'a>);
    15 QueuePop(key: key -> Bytes<'a>);
    16 QueueLen(key: key -> Bytes<'a>);
    17 ListKeys();
    18 Barrier(key: key -> Bytes<'a>, size: int64 -> i64);
}

/// The bytes with which every connection must start: opcode 0, `Validate`, and the magic number.
pub fn handshake() -> [u8; 5] {
    let mut bytes = [0; 5];
    bytes[1..].copy_from_slice(&MAGIC.to_ne_bytes());
    bytes
}

/// Decodes a request that may not have arrived in full. Each length is checked as soon as it is read,
/// so an oversized request is refused before the server has buffered it.
struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<Bytes<'a>, ParseError> {
        if self.position + len > MAX_REQUEST_BYTES {
            return Err(ParseError::Invalid("a request of over 24 MiB"));
        }
        let taken =
            self.bytes.get(self.position..self.position + len).ok_or(ParseError::Incomplete)?;
        self.position += len;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], ParseError> {
        self.take(N)?.try_into().map_err(|_| ParseError::Incomplete)
    }

    fn uint32(&mut self) -> Result<u32, ParseError> {
        self.array().map(u32::from_ne_bytes)
    }

    fn int64(&mut self) -> Result<i64, ParseError> {
        self.array().map(i64::from_ne_bytes)
    }

    fn length(&mut self, limit: usize, reason: &'static str) -> Result<usize, ParseError> {
        match usize::try_from(self.int64()?) {
            Ok(length) if length <= limit => Ok(length),
            _ => Err(ParseError::Invalid(reason)),
        }
    }

    fn key(&mut self) -> Result<Bytes<'a>, ParseError> {
        let len = self.length(MAX_KEY_BYTES, "a key of over 8 KiB")?;
        self.take(len)
    }

    fn blob(&mut self) -> Result<Bytes<'a>, ParseError> {
        let len = self.length(MAX_VALUE_BYTES, "a value of over 8 MiB")?;
        self.take(len)
    }

    fn list<T>(
        &mut self,
        item: impl Fn(&mut Self) -> Result<T, ParseError>,
    ) -> Result<Vec<T>, ParseError> {
        let count = self.length(MAX_KEYS_PER_REQUEST, "too many keys")?;
        (0..count).map(|_| item(self)).collect()
    }

    fn keys(&mut self) -> Result<Vec<Bytes<'a>>, ParseError> {
        self.list(Self::key)
    }

    fn pairs(&mut self) -> Result<Vec<(Bytes<'a>, Bytes<'a>)>, ParseError> {
        self.list(|reader| Ok((reader.key()?, reader.blob()?)))
    }
}

/// Encodes requests and replies. Integers are passed by reference, as `Request::write` binds them.
#[derive(Debug, Default)]
pub struct Writer {
    pub bytes: Vec<u8>,
}

impl Writer {
    pub fn byte(&mut self, byte: u8) {
        self.bytes.push(byte);
    }

    pub fn uint32(&mut self, value: &u32) {
        self.bytes.extend(value.to_ne_bytes());
    }

    pub fn int64(&mut self, value: &i64) {
        self.bytes.extend(value.to_ne_bytes());
    }

    pub fn count(&mut self, count: usize) {
        self.int64(&(count as i64));
    }

    pub fn blob(&mut self, bytes: &[u8]) {
        self.count(bytes.len());
        self.bytes.extend_from_slice(bytes);
    }

    fn key(&mut self, key: &[u8]) {
        self.blob(key);
    }

    fn keys(&mut self, keys: &[Bytes<'_>]) {
        self.count(keys.len());
        for key in keys {
            self.key(key);
        }
    }

    fn pairs(&mut self, pairs: &[(Bytes<'_>, Bytes<'_>)]) {
        self.count(pairs.len());
        for (key, value) in pairs {
            self.key(key);
            self.blob(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_incomplete_until_its_last_byte() {
        let request = Request::MultiSet { pairs: vec![(b"a", b"1"), (b"bc", b"")] };
        let mut out = Writer::default();
        request.write(&mut out);
        for len in 0..out.bytes.len() {
            assert_eq!(Request::parse(&out.bytes[..len]), Err(ParseError::Incomplete));
        }
        assert_eq!(Request::parse(&out.bytes), Ok((request, out.bytes.len())));
    }

    #[test]
    fn a_huge_length_is_refused_before_its_bytes_arrive() {
        let get = [&[3][..], &u64::MAX.to_ne_bytes()].concat();
        assert!(matches!(Request::parse(&get), Err(ParseError::Invalid(_))));
    }
}
