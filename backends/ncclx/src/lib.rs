//! The `ncclx` plugin: the `nccl` backend over Meta's NCCLX, with that library's own dump.
//!
//! NCCLX reads an `ncclConfig_t` past its stated size. That needs no code here, because the `nccl`
//! backend passes every library either no config or one that is padded with zeros. That backend also
//! sets `commDesc` and refuses unsafe settings, since it can load NCCLX too.

use std::ffi::c_void;

use rankwise_backend::{BackendInfo, Dump, Error, ErrorKind, OpKind, Result};
use rankwise_nccl::{Library, NcclBased, Variant, ncclComm_t, ncclResult_t};

rankwise_backend::export_backend!(NcclBased<Ncclx>);

/// The mangled name of `ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&)`.
const COMM_DUMP_SYMBOL: &str = "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_string\
                         IcSt11char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE";

/// `ncclCommDump`. Its second argument is a C++ map, so only `dump.cc` calls it.
type CommDump = unsafe extern "C" fn(ncclComm_t, *mut c_void) -> ncclResult_t;
/// `ncclCommGetUniqueHash`.
type GetUniqueHash = unsafe extern "C" fn(ncclComm_t, *mut u64) -> ncclResult_t;
type PutEntry = unsafe extern "C" fn(*mut c_void, *const u8, usize, *const u8, usize);

unsafe extern "C" {
    /// Defined in `dump.cc`. It calls `dump` on `comm`, and then `put` with `sink` for each entry.
    fn rankwise_ncclx_dump(
        dump: CommDump,
        comm: ncclComm_t,
        put: PutEntry,
        sink: *mut c_void,
    ) -> ncclResult_t;
}

struct Ncclx {
    get_unique_hash: GetUniqueHash,
    /// `None` if the library hides the symbol, or was built with another C++ standard library. Its
    /// collectives still work.
    comm_dump: Option<CommDump>,
}

impl Variant for Ncclx {
    const NAME: &str = "ncclx";
    const HOW_TO_INSTALL: &str = "build comms/ncclx of meta-pytorch/torchcomms as a shared library";
    const HAS_DUMP: bool = true;
    const HAS_PREMUL_SUM_AND_FP8: bool = true;

    fn recognize(library: &Library) -> Result<Self> {
        // SAFETY: `GetUniqueHash` is the function's type in NCCLX's header.
        let Some(get_unique_hash) = (unsafe { library.function("ncclCommGetUniqueHash") }) else {
            let message = "it is not NCCLX (it has no ncclCommGetUniqueHash); use the nccl backend";
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        // SAFETY: the mangled name encodes the arguments of `CommDump`, and NCCLX's header gives its
        // return type.
        Ok(Self { get_unique_hash, comm_dump: unsafe { library.function(COMM_DUMP_SYMBOL) } })
    }

    fn describe(&self, info: BackendInfo) -> BackendInfo {
        info.with_ops([OpKind::Coalesced])
    }

    unsafe fn dump(&self, library: &Library, comm: ncclComm_t) -> Result<Dump> {
        let comm_dump = self
            .comm_dump
            .ok_or_else(|| Error::unsupported("dump, without ncclCommDump for libstdc++,"))?;
        let mut dump = Dump::new();
        // SAFETY: the caller promises that the communicator is live. The sink is a `Dump`, as
        // `put_entry` requires, and outlives the call.
        let status =
            unsafe { rankwise_ncclx_dump(comm_dump, comm, put_entry, (&raw mut dump).cast()) };
        library.check("ncclCommDump", status)?;

        let mut own_hash = 0;
        // SAFETY: the communicator is live, and NCCLX writes one integer to a local variable.
        let status = unsafe { (self.get_unique_hash)(comm, &mut own_hash) };
        library.check("ncclCommGetUniqueHash", status)?;
        if is_of_another_communicator(&dump, own_hash) {
            let note = "\"NCCLX returned the dump of a destroyed communicator, which is left out; set \
                        NCCL_COMMSMONITOR_ENABLE=0 to prevent that\"";
            return Ok(Dump::from([("error".into(), note.into())]));
        }
        Ok(dump)
    }
}

/// NCCLX finds a dump by the communicator's address, and keeps those of destroyed communicators, whose
/// address a new one may get.
fn is_of_another_communicator(dump: &Dump, own_hash: u64) -> bool {
    let Some(hash) = dump.get("commHash") else { return false };
    let digits = hash.trim_matches('"').trim_start_matches("0x");
    u64::from_str_radix(digits, 16) != Ok(own_hash)
}

/// Copies one entry of NCCLX's map into a [`Dump`].
///
/// # Safety
/// `sink` points to a `Dump` that nothing else is using, and each string is valid for its length.
unsafe extern "C" fn put_entry(
    sink: *mut c_void,
    key: *const u8,
    key_len: usize,
    value: *const u8,
    value_len: usize,
) {
    // SAFETY: `dump.cc` passes the data and size of a live `std::string`, whose data is never null.
    let text = |ptr, len| String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(ptr, len) });
    // SAFETY: `dump.cc` passes on the sink from `Ncclx::dump`, which is blocked in that call.
    let dump = unsafe { &mut *sink.cast::<Dump>() };
    dump.insert(text(key, key_len).into_owned(), text(value, value_len).into_owned());
}
