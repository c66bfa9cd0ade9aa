//! The behaviour that all three stores share, and what is special to each.

use std::thread;
use std::time::Duration;

use rankwise_backend::ErrorKind;
use rankwise_store::{FileStore, MemoryStore, Store, TcpServer, TcpStore};

const LONG: Duration = Duration::from_secs(30);

/// `a` and `b` are two views of one empty store.
fn check_store_contract(a: &dyn Store, b: &dyn Store) {
    assert_eq!(b.get("key"), Ok(None));
    assert_eq!(b.wait("key", Duration::from_millis(10)), Ok(None));
    for value in [&b""[..], &[7; 3 << 20], b"text"] {
        a.set("key", value).unwrap();
        assert_eq!(b.get("key").unwrap().as_deref(), Some(value));
    }
    assert_eq!(a.add("key", 1).unwrap_err().kind(), ErrorKind::Store);
    assert_eq!((a.delete("key"), b.delete("key")), (Ok(true), Ok(false)));

    assert_eq!(a.compare_set("cas", b"x", b"y").unwrap(), b"x");
    assert_eq!(b.get("cas"), Ok(None));
    assert_eq!(a.compare_set("cas", b"", b"1").unwrap(), b"1");
    assert_eq!(b.compare_set("cas", b"", b"2").unwrap(), b"1");
    assert_eq!(b.compare_set("cas", b"1", b"2").unwrap(), b"2");

    thread::scope(|scope| {
        let waiter = scope.spawn(|| a.wait("done", Duration::MAX));
        let adders = [a, b, a, b].map(|store| {
            scope.spawn(move || (0..50).map(|_| store.add("count", 2).unwrap()).max())
        });
        assert_eq!(adders.map(|adder| adder.join().unwrap()).into_iter().max(), Some(Some(400)));
        a.set("done", b"yes").unwrap();
        assert_eq!(waiter.join().unwrap(), Ok(Some(b"yes".to_vec())));
    });
    assert_eq!(b.get("count").unwrap().unwrap(), b"400");
}

fn serve() -> (TcpServer, TcpStore) {
    let server = TcpServer::bind("127.0.0.1:0").unwrap();
    let store = TcpStore::connect(server.address(), LONG).unwrap();
    (server, store)
}

#[test]
fn memory_store() {
    let store = MemoryStore::new();
    check_store_contract(&store, &store);
}

#[test]
fn file_store() {
    let folder = tempfile::tempdir().unwrap();
    let open = || FileStore::open(folder.path().join("store")).unwrap();
    check_store_contract(&open(), &open());
}

#[test]
fn tcp_store() {
    let (server, store) = serve();
    check_store_contract(&store, &TcpStore::connect(server.address(), LONG).unwrap());
}

#[test]
fn a_file_that_is_no_store_is_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "my notes").unwrap();
    assert!(FileStore::open(&file).unwrap_err().message().contains("holds something else"));
    assert_eq!(std::fs::read(&file).unwrap(), b"my notes");
}

#[test]
fn a_file_store_survives_a_writer_killed_in_mid_record() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let store = FileStore::open(&file).unwrap();
    store.set("whole", b"1").unwrap();
    store.set("torn", &[0; 100]).unwrap();
    file.as_file().set_len(file.as_file().metadata().unwrap().len() - 5).unwrap();

    FileStore::open(&file).unwrap().set("later", b"2").unwrap();
    let store = FileStore::open(&file).unwrap();
    let values = ["whole", "torn", "later"].map(|key| store.get(key).unwrap());
    assert_eq!(values, [Some(b"1".to_vec()), None, Some(b"2".to_vec())]);
}

#[test]
fn a_dead_server_is_an_error_with_its_address() {
    let (server, store) = serve();
    let address = server.address();
    drop(server);
    let error = store.wait("key", LONG).unwrap_err();
    assert!(error.message().contains(&format!("lost the store at {address}")), "{error}");
}

#[test]
fn a_name_whose_first_address_is_taken_is_not_served_at_its_second() {
    let first = TcpServer::bind("127.0.0.1:0").unwrap();
    let second = ([127, 0, 0, 2], first.address().port()).into();
    let error = TcpServer::bind(&[first.address(), second][..]).unwrap_err();
    assert!(error.message().contains("choose another port"), "{error}");
}
