//! Tests the job's secret between a real client and a real server.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use rankwise_backend::{ErrorKind, Result};
use rankwise_util::secret::Secret;

use super::admission::{Credentials, greeting};
use super::limits::Limits;
use super::tests::{assert_dropped, raw_client};
use super::wire::{Request, Writer, handshake};
use super::{TcpServer, TcpStore};
use crate::Store;

const LONG: Duration = Duration::from_secs(60);
const RIGHT: Option<&str> = Some("swordfish");

fn secret(text: Option<&str>) -> Option<Secret> {
    text.map(|text| Secret::new(text.as_bytes()))
}

fn serve(text: Option<&str>, limits: Limits) -> TcpServer {
    TcpServer::start("127.0.0.1:0", limits, None, secret(text)).unwrap()
}

fn connect(address: SocketAddr, text: Option<&str>) -> Result<TcpStore> {
    let credentials = Credentials { secret: secret(text), accepts_open_server: false };
    TcpStore::connect_as(&credentials, address, LONG)
}

#[track_caller]
fn assert_refused(result: Result<TcpStore>, text: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{error}");
    assert!(error.message().contains(text) && !error.message().contains("swordfish"), "{error}");
}

#[test]
fn a_secret_that_is_wrong_or_on_one_side_only_is_refused() {
    let guarded = serve(RIGHT, Limits::DEFAULT);
    assert_refused(connect(guarded.address(), None), "asks for the job's secret");
    assert_refused(connect(guarded.address(), Some("swordfish2")), "has another secret");
    assert_refused(connect(serve(None, Limits::DEFAULT).address(), RIGHT), "has no secret");
    let store = connect(guarded.address(), RIGHT).unwrap();
    assert_eq!(store.add("count", 2), Ok(2));
    assert!(!format!("{store:?}").contains("swordfish"));
}

#[test]
fn a_server_that_sends_back_the_clients_own_proof_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let impostor = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.read_exact(&mut greeting()).unwrap();
        socket.write_all(&[0xC5; 33]).unwrap();
        let mut answer = [0; 64];
        socket.read_exact(&mut answer).unwrap();
        socket.write_all(&[&[0xAD], &answer[32..]].concat()).unwrap();
    });
    assert_refused(connect(address, RIGHT), "cannot prove");
    impostor.join().unwrap();
}

#[test]
fn a_request_without_a_proof_is_not_carried_out() {
    let server = serve(RIGHT, Limits::DEFAULT);
    let mut set = Writer::default();
    Request::Set { key: b"/key", value: &[1; 64] }.write(&mut set);
    for start in [handshake().to_vec(), greeting()] {
        let mut stranger = raw_client(&server, &[start, set.bytes.clone()].concat());
        let end = stranger.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    assert_eq!(connect(server.address(), RIGHT).unwrap().get("key"), Ok(None));
}

#[test]
fn silent_strangers_make_room_for_a_rank() {
    let limits =
        Limits { max_unproven: 4, max_connections: 4, max_stall_checks: 1000, ..Limits::DEFAULT };
    let server = serve(RIGHT, limits);
    let strangers = Vec::from_iter((0..20).map(|_| raw_client(&server, &greeting()[..3])));
    assert_eq!(connect(server.address(), RIGHT).unwrap().add("count", 1), Ok(1));
    strangers.into_iter().take(17).for_each(assert_dropped);
}

#[test]
fn a_silent_stranger_is_dropped_in_time_but_an_idle_rank_is_not() {
    let server = serve(RIGHT, Limits { max_stall_checks: 1, ..Limits::DEFAULT });
    let mut rank = raw_client(&server, &[]);
    Credentials { secret: secret(RIGHT), accepts_open_server: false }.greet(&mut rank).unwrap();
    assert_dropped(raw_client(&server, &[]));
    let mut count = Writer::default();
    Request::CountKeys {}.write(&mut count);
    rank.write_all(&count.bytes).unwrap();
    rank.read_exact(&mut [0; 8]).unwrap();
}
