//! What a child asks of its rank. Each request and each reply is one line of JSON.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The rank answers each at once. The variants after `Plan` are the store's methods.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Plan,
    Set { key: String, value: Vec<u8> },
    Get { key: String },
    Add { key: String, amount: i64 },
    CompareSet { key: String, expected: Vec<u8>, desired: Vec<u8> },
    Delete { key: String },
    LocalAddress,
}

/// The method's result, or the text of its error.
pub type Reply<T> = Result<T, String>;

/// Either end of the socket.
#[derive(Debug)]
pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}
