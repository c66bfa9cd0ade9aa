//! The thread that makes a communicator's connections, and learns how its peers end.
//!
//! Two ranks that exchange data have two kinds of connection:
//!
//! 1. A *control* connection, which the first to need the other dials. If both do so at once, there are
//!    two. It stays empty until a rank says why it closes. So that reason never queues behind data, and
//!    the kernel's keepalives never pause for a full window.
//! 2. The *data* connection, which the higher rank dials next. From then on the launches use it directly.
//!
//! This is a thread so that a rank which computes still admits members and turns strangers away. It never
//! blocks on anything but its own poll, and so can be joined.

mod acceptor;
mod dial;
mod event_loop;
mod source;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use mio::net::TcpListener;
use mio::{Poll, Waker};
use rankwise_backend::Error;

use self::acceptor::Acceptor;
use self::event_loop::{EventLoop, Request};
use self::source::Source;
use crate::handshake::Credentials;
use crate::peers::Peers;
use crate::timeouts::Timeouts;

/// The handle of the thread.
#[derive(Debug)]
pub struct Connector {
    requests: Sender<Request>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

impl Connector {
    pub fn start(
        peers: Arc<Peers>,
        listener: TcpListener,
        credentials: Credentials,
        timeouts: Timeouts,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), Source::Waker.token())?;
        let (requests, received) = mpsc::channel();
        let secret = credentials.secret.clone();
        let acceptor = Acceptor::new(
            poll.registry(),
            listener,
            credentials,
            timeouts,
            peers.rank,
            peers.all.len(),
        )?;
        let thread = std::thread::Builder::new().name("rankwise-tcp".into()).spawn(move || {
            if let Err(cause) =
                EventLoop::new(poll, acceptor, &peers, secret, timeouts).run(&received)
            {
                peers.own_failure.get_or_init(|| Error::system("watch the connections", cause));
                peers.abort();
            }
        })?;
        Ok(Self { requests, waker, thread: Some(thread) })
    }

    /// Has the thread connect to `peer`, whose contact is set. It wakes the launch when it has, or has failed.
    pub fn connect(&self, peer: usize) {
        self.request(Request::Connect(peer));
    }

    /// Ends the thread, which closes the listener.
    pub fn stop(&mut self) {
        if self.request(Request::Stop)
            && let Some(thread) = self.thread.take()
        {
            // A panic of the thread has been printed already.
            let _ = thread.join();
        }
    }

    /// Returns whether the thread will see the request. One that has ended has failed the communicator.
    fn request(&self, request: Request) -> bool {
        self.requests.send(request).is_ok() && self.waker.wake().is_ok()
    }
}
