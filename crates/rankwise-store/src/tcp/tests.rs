//! Tests the server against clients that speak another protocol, stall, or exceed its limits.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use proptest::prelude::*;

use super::fuzz::fuzz_server;
use super::limits::Limits;
use super::peer_user::{AllowedUser, UidLookup};
use super::wire::{MAGIC, Request, Writer};
use super::{TcpServer, TcpStore};
use crate::Store;

const LONG: Duration = Duration::from_secs(60);
const MIB: usize = 1 << 20;

fn serve(limits: Limits) -> (TcpServer, TcpStore) {
    let server = TcpServer::start("127.0.0.1:0", limits, None, None).unwrap();
    let store = TcpStore::connect(server.address(), LONG).unwrap();
    (server, store)
}

fn encode(requests: &[Request<'_>]) -> Vec<u8> {
    let mut out = Writer::default();
    for request in requests {
        request.write(&mut out);
    }
    out.bytes
}

fn after_handshake(rest: &[u8]) -> Vec<u8> {
    [&encode(&[Request::Validate { magic: MAGIC }]), rest].concat()
}

pub(super) fn raw_client(server: &TcpServer, sent: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(server.address()).unwrap();
    socket.set_read_timeout(Some(LONG)).unwrap();
    // The server may hang up before the end.
    let _ = socket.write_all(sent);
    socket
}

#[track_caller]
pub(super) fn assert_dropped(mut socket: TcpStream) {
    let end = socket.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}

#[test]
fn a_stray_or_oversized_request_is_dropped_before_its_bytes_come() {
    let (server, store) = serve(Limits::DEFAULT);
    let with_length = |head: &[u8], len: u64| after_handshake(&[head, &len.to_ne_bytes()].concat());
    for sent in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![1],
        after_handshake(&[19]),
        with_length(&[3], (8 << 10) + 1),
        with_length(&[1, 0, 0, 0, 0, 0, 0, 0, 0], 8 * MIB as u64 + 1),
        with_length(&[5], (128 << 10) + 1),
        with_length(&[6], u64::MAX),
    ] {
        assert_dropped(raw_client(&server, &sent));
    }
    assert_eq!(store.add("alive", 1), Ok(1));
}

#[test]
fn a_stalled_client_is_dropped_and_an_idle_one_is_not() {
    let (server, store) = serve(Limits { max_stall_checks: 1, ..Limits::DEFAULT });
    let mut waiting =
        raw_client(&server, &after_handshake(&encode(&[Request::Wait { keys: vec![b"/go"] }])));
    let stalled =
        [&[][..], &[0, 0xCE], &after_handshake(&[1, 5])].map(|sent| raw_client(&server, sent));
    assert_eq!(store.add("alive", 1), Ok(1));
    stalled.into_iter().for_each(assert_dropped);
    store.set("go", b"").unwrap();
    assert_eq!(waiting.read(&mut [0]).unwrap(), 1);
}

#[test]
fn clients_that_never_read_or_never_stop_hold_up_nobody() {
    let (server, store) = serve(Limits::DEFAULT);
    store.set("large", &vec![0; MIB]).unwrap();
    let _never_reads = raw_client(
        &server,
        &after_handshake(&encode(&[Request::Get { key: b"/large" }]).repeat(2000)),
    );
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut flooder = raw_client(&server, &after_handshake(&[]));
            let flood = encode(&[Request::Set { key: b"/", value: b"" }]).repeat(10_000);
            while !is_done.load(Ordering::Relaxed) {
                flooder.write_all(&flood).unwrap();
            }
        });
        let counts =
            store.wait("", LONG).and_then(|_| (0..100).try_fold(0, |_, _| store.add("n", 1)));
        is_done.store(true, Ordering::Relaxed);
        assert_eq!(counts, Ok(100));
    });
}

#[test]
fn a_full_store_refuses_more_and_keeps_what_it_has() {
    let (server, store) = serve(Limits { max_stored_bytes: 3 * MIB, ..Limits::DEFAULT });
    let value = &vec![7; MIB][..];
    store.set("a", value).unwrap();
    store.set("b", value).unwrap();
    assert!(store.set("c", value).is_err());
    for request in [
        Request::Append { key: b"/a", value },
        Request::QueuePush { key: b"/q", value },
        Request::MultiSet { pairs: vec![(b"/a", b""), (b"/c", value)] },
        Request::Wait { keys: vec![&value[..1000]; 1000] },
    ] {
        assert_dropped(raw_client(&server, &after_handshake(&encode(&[request]))));
    }
    assert_eq!((store.get("a").unwrap().as_deref(), store.get("c")), (Some(value), Ok(None)));
    store.set("a", value).unwrap();
    store.delete("b").unwrap();
    store.set("c", value).unwrap();
}

#[test]
fn buffers_are_limited_and_small_requests_still_pass() {
    let (server, store) = serve(Limits { max_buffered_bytes: 2 * MIB, ..Limits::DEFAULT });
    store.set("a", &vec![0; MIB]).unwrap();
    assert!(store.set("b", &vec![0; 3 * MIB]).is_err());
    assert_dropped(raw_client(
        &server,
        &after_handshake(&encode(&[Request::MultiGet { keys: vec![b"/a"; 3] }])),
    ));
    let (_server, store) = serve(Limits { max_buffered_bytes: 0, ..Limits::DEFAULT });
    assert_eq!(store.compare_set("small", b"", b"1").unwrap(), b"1");
}

#[test]
fn connections_are_limited() {
    let (server, store) = serve(Limits { max_connections: 1, ..Limits::DEFAULT });
    assert_eq!(store.add("alive", 1), Ok(1));
    assert_dropped(raw_client(&server, &after_handshake(&encode(&[Request::CountKeys {}]))));
    assert_eq!(store.add("alive", 1), Ok(2));
}

#[test]
fn a_private_server_admits_one_user() {
    let lookup = UidLookup::detect().unwrap();
    let own_uid = rustix::process::geteuid().as_raw();
    for (uid, is_admitted) in [(own_uid, true), (own_uid + 1, false)] {
        let server = TcpServer::start(
            "127.0.0.1:0",
            Limits::DEFAULT,
            Some(AllowedUser { uid, lookup }),
            None,
        )
        .unwrap();
        // A client cannot tell a refusal from a proxy whose server is not up yet, so it retries.
        match TcpStore::connect(server.address(), Duration::from_millis(100)) {
            Ok(store) => assert!(is_admitted && store.add("key", 1) == Ok(1)),
            Err(error) => {
                assert!(!is_admitted && error.message().contains("another user"), "{error}")
            }
        }
    }
}

/// Every opcode, in cases whose replies do not depend on the order of a table.
fn every_request() -> Vec<Request<'static>> {
    use Request::*;
    vec![
        Validate { magic: MAGIC },
        Ping { nonce: 7 },
        Set { key: b"a", value: b"1" },
        ListKeys {},
        Append { key: b"a", value: b"2" },
        Append { key: b"new", value: b"x" },
        Add { key: b"a", amount: -15 },
        Get { key: b"a" },
        CompareSet { key: b"c", expected: b"x", desired: b"y" },
        CompareSet { key: b"c", expected: b"", desired: b"y" },
        CompareSet { key: b"c", expected: b"x", desired: b"z" },
        MultiSet { pairs: vec![(b"d", b""), (b"e", b"5")] },
        MultiGet { keys: vec![b"e", b"d", b"new"] },
        Check { keys: vec![b"a", b"e"] },
        Check { keys: vec![b"a", b"absent"] },
        Wait { keys: vec![b"a", b"e"] },
        Wait { keys: vec![b"absent"] },
        CancelWait {},
        Delete { key: b"d" },
        Delete { key: b"d" },
        CountKeys {},
        QueuePush { key: b"q", value: b"first" },
        QueuePush { key: b"q", value: b"second" },
        QueueLen { key: b"q" },
        Check { keys: vec![b"q"] },
        QueuePop { key: b"q" },
        QueuePop { key: b"q" },
        QueuePop { key: b"q" },
        Barrier { key: b"b", size: 1 },
        Get { key: b"b" },
    ]
}

#[test]
#[ignore = "needs PyTorch; `just test-torch` installs it"]
fn pytorchs_server_answers_every_opcode_with_the_same_bytes() {
    const SERVE: &str = "
import socket, sys, torch.distributed as dist
listener = socket.create_server(('127.0.0.1', 0))
port = listener.getsockname()[1]
store = dist.TCPStore('127.0.0.1', port, is_master=True, master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()";
    // A ping with this nonce follows each request, and its echo marks the end of the reply.
    const END: u32 = 0x0bad_cafe;
    let mut python = Command::new(std::env::var_os("RANKWISE_TEST_PYTHON").unwrap());
    python.args(["-c", SERVE]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut python = python.spawn().unwrap();
    let port = BufReader::new(python.stdout.take().unwrap()).lines().next().unwrap().unwrap();

    let replies = |port: u16| {
        let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_read_timeout(Some(LONG)).unwrap();
        let exchange = |request: Request<'static>| {
            socket.write_all(&encode(&[request.clone(), Request::Ping { nonce: END }])).unwrap();
            let mut reply = Vec::new();
            let mut byte = [0];
            while !reply.ends_with(&END.to_ne_bytes()) {
                socket.read_exact(&mut byte).unwrap();
                reply.extend(byte);
            }
            (request, reply)
        };
        every_request().into_iter().map(exchange).collect::<Vec<_>>()
    };
    let (server, _) = serve(Limits::DEFAULT);
    let ours = replies(server.address().port());
    let theirs = replies(port.parse().unwrap());
    // `wait` closes the script's stdin, which ends it.
    python.wait().unwrap();
    for (ours, theirs) in ours.iter().zip(&theirs) {
        assert_eq!(ours, theirs);
    }
    let opcodes: BTreeSet<_> = every_request().into_iter().map(|one| encode(&[one])[0]).collect();
    assert_eq!(opcodes, (0..=18).collect());
}

/// A packet that holds something like a request: an opcode, and then short keys and small numbers.
fn packet() -> impl Strategy<Value = Vec<u8>> {
    let field = prop_oneof![
        (0..3_u64).prop_map(|number| number.to_ne_bytes().to_vec()),
        (b'0'..b'4').prop_map(|digit| [&1_u64.to_ne_bytes()[..], &[digit]].concat()),
    ];
    (0..4_u8, 0..20_u8, prop::collection::vec(field, 0..4)).prop_map(|(client, opcode, fields)| {
        let fields = fields.concat();
        [vec![(fields.len() as u8 + 1) << 2 | client, opcode], fields].concat()
    })
}

proptest! {
    #[test]
    fn no_bytes_break_the_server(packets in prop::collection::vec(packet(), 0..40)) {
        fuzz_server(&packets.concat());
    }
}

/// A proxy in front of a server. It closes new connections at once until it is `is_up`.
struct Proxy {
    address: SocketAddr,
    is_up: Arc<AtomicBool>,
    clients: Arc<Mutex<Vec<TcpStream>>>,
}

impl Proxy {
    fn start(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let proxy = Self { address, is_up: Arc::default(), clients: Arc::default() };
        let is_up = Arc::clone(&proxy.is_up);
        let clients = Arc::clone(&proxy.clients);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if is_up.load(Ordering::SeqCst) {
                    let upstream = TcpStream::connect(server).unwrap();
                    clients.lock().push(client.try_clone().unwrap());
                    forward(&client, &upstream);
                    forward(&upstream, &client);
                }
            }
        });
        proxy
    }

    fn break_connections(&self) {
        for client in self.clients.lock().drain(..) {
            client.shutdown(Shutdown::Both).unwrap();
        }
    }
}

fn forward(from: &TcpStream, to: &TcpStream) {
    let mut from = from.try_clone().unwrap();
    let mut to = to.try_clone().unwrap();
    std::thread::spawn(move || std::io::copy(&mut from, &mut to));
}

#[test]
fn a_client_retries_while_a_proxy_closes_its_connections() {
    let (server, _) = serve(Limits::DEFAULT);
    let proxy = Proxy::start(server.address());
    let store = std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(200));
            proxy.is_up.store(true, Ordering::SeqCst);
        });
        let store = TcpStore::connect(proxy.address, LONG).unwrap();
        assert!(proxy.is_up.load(Ordering::SeqCst));
        store
    });
    assert_eq!(store.add("count", 1), Ok(1));
}

#[test]
fn every_request_works_after_the_connections_have_broken() {
    let (server, direct) = serve(Limits::DEFAULT);
    let proxy = Proxy::start(server.address());
    proxy.is_up.store(true, Ordering::SeqCst);
    let store = TcpStore::connect(proxy.address, LONG).unwrap();
    let after_a_break = || {
        proxy.break_connections();
        &store
    };
    assert_eq!(after_a_break().set("key", b"one"), Ok(()));
    assert_eq!(after_a_break().compare_set("key", b"one", b"two"), Ok(b"two".to_vec()));
    assert_eq!(after_a_break().add("count", 1), Ok(1));
    assert_eq!(after_a_break().delete("key"), Ok(true));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| store.wait("late", LONG));
        std::thread::sleep(Duration::from_millis(100));
        proxy.break_connections();
        direct.set("late", b"here").unwrap();
        assert_eq!(waiter.join().unwrap(), Ok(Some(b"here".to_vec())));
    });
}

#[test]
fn a_port_that_never_replies_is_given_up_at_the_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let error =
        TcpStore::connect(silent.local_addr().unwrap(), Duration::from_secs(1)).unwrap_err();
    assert!(error.message().contains("does not reply"), "{error}");
}
