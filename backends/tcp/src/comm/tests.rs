//! Communicators in one process, with no group above them to explain or hide their errors.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_backend::Direction::{self, Recv, Send};
use rankwise_backend::{DType, KeyValue, RawBuffer, RetainedStore};
use socket2::{SockFilter, SockRef};

use super::*;
use crate::handshake::{Calling, Failure};
use crate::wire::{Caller, PublishedAddress, Purpose};

const DEADLINE: Duration = Duration::from_secs(60);

/// All addresses are published before the first launch, so nobody has to wait for one.
#[derive(Clone, Debug, Default)]
struct Keys(Arc<Mutex<BTreeMap<String, Vec<u8>>>>);

impl RetainedStore for Keys {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().insert(key.into(), value.into());
        Ok(())
    }
    fn wait(&self, key: &str, _: Duration) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }
}

impl KeyValue for Keys {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        RetainedStore::set(self, key, value)
    }
    fn wait(&self, key: &str) -> Result<Vec<u8>> {
        Ok(self.0.lock()[key].clone())
    }
    fn retain(&self) -> Result<Arc<dyn RetainedStore>> {
        Ok(Arc::new(self.clone()))
    }
}

/// Makes a communicator for each of `secrets`, with the shortest heartbeat timeout.
fn comms_with<const N: usize>(keys: &Keys, address: &str, secrets: [&str; N]) -> [TcpComm; N] {
    let members: Vec<_> = (0..N).collect();
    let hints = [(INTERFACE_HINT.into(), address.into())];
    let deadline = Deadline::new(Some(DEADLINE));
    std::array::from_fn(|rank| {
        let mut init = Init::new("test", rank, &members, keys, &deadline);
        init.hints = &hints;
        init.heartbeat_timeout = Some(Duration::from_secs(1));
        TcpComm::new(&init, Secret::new(secrets[rank].as_bytes())).unwrap()
    })
}

fn comms<const N: usize>() -> [TcpComm; N] {
    comms_with(&Keys::default(), "127.0.0.1", ["secret"; N])
}

fn transfer(comm: &TcpComm, direction: Direction, peer: usize, bytes: &mut [u8]) -> Result<()> {
    let buffer = RawBuffer::new(bytes.as_mut_ptr(), bytes.len(), DType::U8);
    let transfers = [Transfer::new(direction, peer, buffer, 0)];
    // SAFETY: the buffer is borrowed exclusively until this returns.
    unsafe { comm.run(&transfers, &Deadline::new(Some(DEADLINE))) }
}

/// Passes one byte, which connects the two.
fn pass(from: &TcpComm, to: &TcpComm) {
    let mut byte = [0];
    std::thread::scope(|scope| {
        scope.spawn(|| transfer(from, Send, to.peers.rank, &mut [7]).unwrap());
        transfer(to, Recv, from.peers.rank, &mut byte).unwrap();
    });
    assert_eq!(byte, [7]);
}

#[track_caller]
fn assert_recv_fails(comm: &TcpComm, peer: usize, kind: ErrorKind, ranks: &[usize]) -> Error {
    let error = transfer(comm, Recv, peer, &mut [0]).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    error
}

/// Has the kernel drop every packet for `socket`, as a cut network does.
fn cut(socket: &impl AsFd) {
    let drop_all = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    SockRef::from(socket).attach_filter(&[drop_all]).unwrap();
}

/// Points the published address of `rank` at a listener that never answers.
fn cut_listener(keys: &Keys, rank: usize) -> std::net::TcpListener {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    cut(&listener);
    let address = listener.local_addr().unwrap();
    let published =
        PublishedAddress { token: [0; 32], port: address.port(), addresses: vec![address.ip()] };
    KeyValue::set(keys, &format!("tcp/{rank}"), &published.encode()).unwrap();
    listener
}

#[test]
fn ranks_connect_over_ipv6() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this machine has no IPv6");
    }
    let [one, other] = comms_with(&Keys::default(), "::1", [""; 2]);
    pass(&one, &other);
    assert!(one.dump()["peer_1"].starts_with("[::1]"));
}

#[test]
fn strangers_are_dropped_and_do_not_keep_a_member_out() {
    let [one, other] = comms();
    let connect = || {
        let stream = TcpStream::connect(one.listens_on).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream
    };
    let mut silent: Vec<_> = (0..100).map(|_| connect()).collect();
    silent[0].read_to_end(&mut Vec::new()).unwrap();
    silent[99].write_all(b"GET / HTTP/1.1\r\n").unwrap();

    // One of these has not read the store, and the other lacks the secret.
    let token = other.directory.look_up(0, DEADLINE).unwrap().unwrap().token;
    let call = |token, secret: &[u8], address| {
        let mut calling = Calling::new(Caller { rank: 1, purpose: Purpose::Data });
        let credentials = Credentials { token, secret: Secret::new(secret) };
        calling.advance(connect(), &credentials.for_listener(0, address))
    };
    assert!(matches!(call([0; 32], b"secret", one.listens_on), Err(Failure::Io(_))));
    assert!(matches!(call(token, b"guess", one.listens_on), Err(Failure::WrongSecret)));
    // This is what arrives if someone passes on a handshake that a member has made with their address.
    let forwarder = "127.0.0.1:1".parse().unwrap();
    assert!(matches!(call(token, b"secret", forwarder), Err(Failure::Io(_))));
    pass(&other, &one);
}

#[test]
fn members_with_different_secrets_are_both_told_so() {
    let comms = comms_with(&Keys::default(), "127.0.0.1", ["secret", ""]);
    for (rank, comm) in comms.iter().enumerate() {
        let error = assert_recv_fails(comm, 1 - rank, ErrorKind::InvalidConfig, &[0, 1]);
        assert!(error.message().contains("RANKWISE_SECRET"), "{error}");
    }
}

#[test]
fn a_receive_of_another_length_fails() {
    let [one, other] = comms();
    pass(&one, &other);
    transfer(&one, Send, 1, &mut [1, 2]).unwrap();
    assert_recv_fails(&other, 0, ErrorKind::Mismatch, &[0, 1]);
}

#[test]
fn an_abort_is_passed_on_with_the_rank_that_began_it() {
    let [first, second, third] = comms();
    pass(&first, &second);
    first.abort();
    assert_recv_fails(&second, 0, ErrorKind::Aborted, &[0]);
    second.abort();
    // These two had not connected.
    assert_recv_fails(&third, 1, ErrorKind::Aborted, &[0]);
}

#[test]
fn an_abort_reaches_a_rank_that_waits_for_another_peer_or_for_none() {
    let [first, second, _silent] = comms();
    pass(&first, &second);
    assert_eq!(second.health(), Ok(()));
    first.abort();
    let error = assert_recv_fails(&second, 2, ErrorKind::Aborted, &[0]);
    assert_eq!(second.health(), Err(error));
}

#[test]
fn a_rank_that_refuses_is_lost_and_its_victim_is_not_blamed() {
    let [first, second, third] = comms();
    drop(first);
    assert_recv_fails(&second, 0, ErrorKind::PeerLost, &[0]);
    second.abort();
    assert_recv_fails(&third, 1, ErrorKind::PeerLost, &[0]);
}

#[test]
fn what_waits_in_the_senders_socket_arrives_after_it_has_left() {
    let [sender, receiver] = comms();
    pass(&sender, &receiver);
    let socket = SockRef::from(&receiver.peers.all[0].data.get().unwrap().stream);
    socket.set_recv_buffer_size(64 << 10).unwrap();
    // This is more than the receiver's kernel takes.
    let mut sent = vec![7; 300 << 10];
    transfer(&sender, Send, 1, &mut sent).unwrap();
    sender.destroy();
    assert!(socket::is_delivered(&sender.peers.all[1].data.get().unwrap().stream));
    drop(sender);

    let mut received = vec![0; sent.len()];
    transfer(&receiver, Recv, 0, &mut received).unwrap();
    assert!(received == sent);
    let error = assert_recv_fails(&receiver, 0, ErrorKind::PeerLost, &[0]);
    assert!(error.message().contains("left the group"), "{error}");
}

#[test]
fn a_late_receiver_is_not_cut_off_and_its_sender_sleeps() {
    let [sender, receiver] = comms();
    pass(&sender, &receiver);
    let lateness = 2 * sender.timeouts.silence;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            transfer(&sender, Send, 1, &mut vec![0; 64 << 20]).unwrap();
            let used = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
            assert!(Duration::try_from(used).unwrap() < lateness / 4, "{used:?}");
        });
        std::thread::sleep(lateness);
        transfer(&receiver, Recv, 0, &mut vec![0; 64 << 20]).unwrap();
    });
}

#[test]
fn a_cut_on_connect_names_all_ranks_that_do_not_answer() {
    let keys = Keys::default();
    let [comm, _cut, _healthy, gone, _cut_too] = comms_with(&keys, "127.0.0.1", [""; 5]);
    drop(gone);
    let listeners = [1, 4].map(|rank| cut_listener(&keys, rank));
    let error = assert_recv_fails(&comm, 1, ErrorKind::Unreachable, &[1, 4]);
    let text = format!("127.0.0.1 cannot reach the peer at {}", listeners[0].local_addr().unwrap());
    assert!(error.message().starts_with(&text), "{error}");
}

#[test]
fn a_cut_fails_a_send_that_has_data_outstanding() {
    let [sender, receiver] = comms();
    pass(&sender, &receiver);
    for comm in [&sender, &receiver] {
        comm.peers.untold_controls().iter().for_each(cut);
    }
    cut(&receiver.peers.all[0].data.get().unwrap().stream);
    let error = transfer(&sender, Send, 1, &mut vec![0; 64 << 20]).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Unreachable, &[1][..]), "{error}");
}
