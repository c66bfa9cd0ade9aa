//! The server's thread. It polls all sockets, and never blocks on any one client.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use rankwise_util::log_thread;
use rankwise_util::secret::Secret;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::connection::{Progress, nonblocking};
use super::limits::Limits;
use super::peer_user::AllowedUser;
use super::scheduler::Scheduler;
use super::service::ClientId;
use crate::timeouts::STALL_CHECK_INTERVAL;

// Every other token is a client's id.
const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);

/// How many connections are accepted before the existing clients are served again. It is well below the
/// limit on unproven connections, so that each has a few rounds for its proof before newer ones can push it out.
const MAX_ACCEPTS_PER_ROUND: usize = 32;

pub struct EventLoop {
    poll: Poll,
    listener: TcpListener,
    /// If this is `None`, anyone may connect.
    allowed_user: Option<AllowedUser>,
    scheduler: Scheduler<TcpStream>,
    last_client_id: ClientId,
}

impl EventLoop {
    pub fn new(
        listener: std::net::TcpListener,
        mut limits: Limits,
        allowed_user: Option<AllowedUser>,
        secret: Option<Secret>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut listener = TcpListener::from_std(listener);
        let poll = Poll::new()?;
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        // The process needs most of its descriptors for the ranks and for its own work.
        if let Some(descriptors) = getrlimit(Resource::Nofile).current {
            limits.max_unproven = limits.max_unproven.min(descriptors as usize / 4);
        }
        let scheduler = Scheduler::new(limits, secret);
        Ok(Self { poll, listener, allowed_user, scheduler, last_client_id: 0 })
    }

    /// Makes the waker that ends [`run`](Self::run). mio allows only one for each loop.
    pub fn stop_waker(&self) -> io::Result<Waker> {
        Waker::new(self.poll.registry(), STOP)
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(1024);
        let mut last_stall_check = Instant::now();
        let mut has_pending_accepts = false;
        let mut has_more_work = false;
        loop {
            let timeout = if has_more_work { Duration::ZERO } else { STALL_CHECK_INTERVAL };
            match self.poll.poll(&mut events, Some(timeout)) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => {
                    log_thread::submit(move || tracing::error!("the store stopped: {error}"));
                    return;
                }
            }
            for event in &events {
                match event.token() {
                    STOP => return,
                    LISTENER => has_pending_accepts = true,
                    Token(client) => self.scheduler.mark_ready(client),
                }
            }

            self.scheduler.run_round();
            has_more_work = self.scheduler.has_ready_clients();

            if has_pending_accepts {
                match self.accept_some() {
                    Ok(Progress::Blocked) => has_pending_accepts = false,
                    Ok(Progress::More) => has_more_work = true,
                    // Polling is edge-triggered, so the waiting connections will not be reported
                    // again. The flag stays set, and the next iteration retries.
                    Err(_) => {}
                }
            }

            // A stall is measured in checks and not by the clock. Time during which this process
            // was suspended therefore does not count against the clients.
            if last_stall_check.elapsed() >= STALL_CHECK_INTERVAL {
                self.scheduler.drop_stalled_clients();
                last_stall_check = Instant::now();
            }
        }
    }

    fn accept_some(&mut self) -> io::Result<Progress> {
        for _ in 0..MAX_ACCEPTS_PER_ROUND {
            match nonblocking(|| self.listener.accept()) {
                Ok(Some((socket, address))) => {
                    if let Err(cause) = self.add_client(socket, address) {
                        log_thread::submit(move || {
                            tracing::warn!("the store refused a client at {address}: {cause}")
                        });
                    }
                }
                Ok(None) => return Ok(Progress::Blocked),
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
                    raise_file_limit().inspect_err(|_| {
                        log_thread::submit(move || {
                            tracing::warn!("the store is out of descriptors; raise `ulimit -Hn`")
                        });
                    })?;
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(Progress::More)
    }

    fn add_client(&mut self, mut socket: TcpStream, address: SocketAddr) -> io::Result<()> {
        if self.scheduler.is_full() {
            return Err(io::Error::other("it has too many connections"));
        }
        if let Some(allowed) = self.allowed_user {
            check_user(allowed, address, socket.local_addr()?)?;
        }
        self.last_client_id += 1;
        let client = self.last_client_id;
        socket.set_nodelay(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut socket, Token(client), interest)?;
        self.scheduler.add(client, socket);
        Ok(())
    }
}

fn check_user(allowed: AllowedUser, client: SocketAddr, server: SocketAddr) -> io::Result<()> {
    let mut uid = allowed.lookup.peer_uid(client, server);
    if uid.is_none() {
        // The lookup needs a file descriptor, and the client's socket may have taken the last one.
        let raised = raise_file_limit();
        if raised.is_ok() {
            uid = allowed.lookup.peer_uid(client, server);
        }
    }
    if uid != Some(allowed.uid) {
        return Err(io::Error::other("it is another user's, or has gone"));
    }
    Ok(())
}

/// Raises the soft limit on open files to the hard limit, and fails if it is there already. The usual
/// soft limit of 1,024 is only enough for a few hundred ranks.
fn raise_file_limit() -> io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current == maximum {
        return Err(Errno::MFILE.into());
    }
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
