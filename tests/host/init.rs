//! What a backend is told when it connects, and its use of the store afterwards.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwise::{AnyBackend, CommBackend, Device, ProcessGroup, Result, TcpServer, TcpStore};
use rankwise_backend::{Dump, Init, Launch, Layer, LayerComm, Layered, RetainedStore};
use rankwise_tests::{DEADLINE, plugin, threads};

/// A stand-in for a transport that connects lazily: two ranks exchange keys in their first launch. Its
/// dump says what it was told.
struct Lazy;

struct LazyState {
    rank: usize,
    store: Arc<dyn RetainedStore>,
    dump: Mutex<Dump>,
}

/// The names of the links for which it has connected in this process.
static LINKS: Mutex<Vec<String>> = Mutex::new(Vec::new());

// SAFETY: it changes neither the communicators, the info nor a launch.
unsafe impl Layer for Lazy {
    const NAME: &str = "lazy";
    type State = LazyState;

    fn open() -> Result<Self> {
        Ok(Self)
    }

    fn new_state(&self, init: &Init<'_>) -> Result<LazyState> {
        if init.is_link {
            LINKS.lock().unwrap().push(init.name.into());
        }
        let dump = Dump::from([
            ("address".into(), format!("{:?}", init.local_address)),
            ("heartbeat_timeout".into(), format!("{:?}", init.heartbeat_timeout)),
        ]);
        Ok(LazyState { rank: init.rank, store: init.store.retain()?, dump: Mutex::new(dump) })
    }

    fn dump(&self, _: &AnyBackend, comm: &LayerComm<LazyState>) -> Result<Dump> {
        Ok(comm.state.dump.lock().unwrap().clone())
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<LazyState>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let LazyState { rank, store, dump } = &comm.state;
        if !dump.lock().unwrap().contains_key("peer") {
            assert_eq!(store.wait("unset", Duration::ZERO)?, None);
            store.set(&format!("port/{rank}"), format!("{}", 7000 + rank).as_bytes())?;
            store.set("empty", b"")?;
            assert_eq!(store.wait("empty", Duration::ZERO)?, Some(Vec::new()));
            let port = store.wait(&format!("port/{}", 1 - rank), DEADLINE)?.unwrap();
            dump.lock().unwrap().insert("peer".into(), String::from_utf8(port).unwrap());
        }
        // SAFETY: the launch is passed on unchanged.
        unsafe { inner.launch(&comm.inner, launch) }
    }
}

rankwise_backend::register_backend!("test-lazy", Layered<Lazy>);

/// The stand-in linked, and behind a plugin, where its `Init` has crossed the ABI both ways.
fn selections() -> [String; 2] {
    ["test-lazy".into(), format!("{}:test-lazy", plugin("log"))]
}

#[test]
fn a_backend_can_use_the_store_after_create_and_knows_a_link() {
    for selection in selections() {
        threads(AnyBackend::open(Some(OsStr::new(&selection))).unwrap(), 2, |group| {
            let peer = 1 - group.rank();
            group.barrier().unwrap();
            assert_eq!(group.dump().backend_state.unwrap()["peer"], (7000 + peer).to_string());

            let link = group.link(peer).unwrap();
            link.send(&1_u8).unwrap();
            link.recv(&mut 0_u8).unwrap();
            group.destroy().unwrap();
        });
        let mut links = std::mem::take(&mut *LINKS.lock().unwrap());
        links.sort();
        links.dedup();
        assert_eq!(links, ["world/link 0 to 1", "world/link 1 to 0"]);
    }
}

#[test]
fn the_local_address_is_the_one_that_reaches_the_store() {
    for selection in selections() {
        let address_of =
            |group: ProcessGroup| group.dump().backend_state.unwrap()["address"].clone();
        let builder = ProcessGroup::builder(Device::host()).backend(selection);
        assert_eq!(address_of(builder.clone().build().unwrap()), "None");

        let server = TcpServer::bind_private().unwrap();
        let store = Arc::new(TcpStore::connect(server.address(), DEADLINE).unwrap());
        let expected = format!("{:?}", Some(IpAddr::V4(Ipv4Addr::LOCALHOST)));
        assert_eq!(address_of(builder.rank(0, 1, store).build().unwrap()), expected);
    }
}

#[test]
fn with_no_backend_named_ranks_that_share_memory_get_shm_even_with_a_hint_for_tcp() {
    let build = |hint| ProcessGroup::builder(Device::host()).hint(hint, "lo").build();
    assert_eq!(build("interface").unwrap().backend_info().name, "shm");
    rankwise_tests::assert_error(build("speed"), rankwise::ErrorKind::InvalidConfig, "no hint");
}

#[test]
fn a_backend_is_told_the_heartbeat_timeout() {
    for selection in selections() {
        let builder = ProcessGroup::builder(Device::host()).backend(selection);
        let group = builder.heartbeat_timeout(Duration::from_millis(7500)).build().unwrap();
        assert_eq!(group.dump().backend_state.unwrap()["heartbeat_timeout"], "Some(7.5s)");
    }
}
