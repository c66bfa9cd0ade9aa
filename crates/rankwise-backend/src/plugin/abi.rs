//! The C ABI, version 1. `include/rankwise_plugin.h` is made from this file, and `docs/abi.md` has
//! the rules.
//!
//! No existing field or constant ever changes. A struct that starts with `size` may get more fields
//! at its end, and a family of constants may get more members.

use std::ffi::c_void;

/// `RANKWISE_OK`, or one of `RANKWISE_ERROR_*`.
pub type RankwiseStatus = u32;

pub const RANKWISE_OK: u32 = 0;
pub const RANKWISE_ERROR_INVALID_ARGUMENT: u32 = 1;
pub const RANKWISE_ERROR_INVALID_CONFIG: u32 = 2;
pub const RANKWISE_ERROR_UNAVAILABLE: u32 = 3;
pub const RANKWISE_ERROR_UNSUPPORTED: u32 = 4;
pub const RANKWISE_ERROR_TIMEOUT: u32 = 5;
pub const RANKWISE_ERROR_ABORTED: u32 = 6;
pub const RANKWISE_ERROR_MISMATCH: u32 = 7;
pub const RANKWISE_ERROR_PEER_LOST: u32 = 8;
pub const RANKWISE_ERROR_DESTROYED: u32 = 9;
pub const RANKWISE_ERROR_STORE: u32 = 10;
pub const RANKWISE_ERROR_DEVICE: u32 = 11;
pub const RANKWISE_ERROR_SYSTEM: u32 = 12;
pub const RANKWISE_ERROR_BACKEND: u32 = 13;
pub const RANKWISE_ERROR_EXCLUDED: u32 = 14;
pub const RANKWISE_ERROR_NOT_A_NUMBER: u32 = 15;
pub const RANKWISE_ERROR_PANICKED: u32 = 16;
/// Since 1.1. An older host reads it as `RANKWISE_ERROR_BACKEND`.
pub const RANKWISE_ERROR_UNREACHABLE: u32 = 17;

pub const RANKWISE_OP_TRANSFERS: u32 = 0;
pub const RANKWISE_OP_BARRIER: u32 = 1;
pub const RANKWISE_OP_ALL_REDUCE: u32 = 2;
pub const RANKWISE_OP_REDUCE: u32 = 3;
pub const RANKWISE_OP_BROADCAST: u32 = 4;
pub const RANKWISE_OP_ALL_GATHER: u32 = 5;
pub const RANKWISE_OP_ALL_GATHER_UNEVEN: u32 = 6;
pub const RANKWISE_OP_REDUCE_SCATTER: u32 = 7;
pub const RANKWISE_OP_REDUCE_SCATTER_UNEVEN: u32 = 8;
pub const RANKWISE_OP_ALL_TO_ALL: u32 = 9;
pub const RANKWISE_OP_ALL_TO_ALL_UNEVEN: u32 = 10;
pub const RANKWISE_OP_GATHER: u32 = 11;
pub const RANKWISE_OP_GATHER_UNEVEN: u32 = 12;
pub const RANKWISE_OP_SCATTER: u32 = 13;
pub const RANKWISE_OP_SCATTER_UNEVEN: u32 = 14;
/// Since 1.1. A plugin gets it if its info lists an extension.
pub const RANKWISE_OP_EXTENSION: u32 = 15;
/// Since 1.1. A plugin gets it if its info names a native handle.
pub const RANKWISE_OP_NATIVE: u32 = 16;
/// Since 1.1. Collectives in one launch. A plugin gets it if its info's `ops` has it.
pub const RANKWISE_OP_COALESCED: u32 = 17;

pub const RANKWISE_DTYPE_I8: u32 = 0;
pub const RANKWISE_DTYPE_U8: u32 = 1;
pub const RANKWISE_DTYPE_I32: u32 = 2;
pub const RANKWISE_DTYPE_U32: u32 = 3;
pub const RANKWISE_DTYPE_I64: u32 = 4;
pub const RANKWISE_DTYPE_U64: u32 = 5;
pub const RANKWISE_DTYPE_F16: u32 = 6;
pub const RANKWISE_DTYPE_BF16: u32 = 7;
pub const RANKWISE_DTYPE_F32: u32 = 8;
pub const RANKWISE_DTYPE_F64: u32 = 9;
/// Since 1.1. A plugin gets this and the later types only where its info's `capabilities` list them.
pub const RANKWISE_DTYPE_I16: u32 = 10;
pub const RANKWISE_DTYPE_U16: u32 = 11;
pub const RANKWISE_DTYPE_F8E4M3: u32 = 12;
pub const RANKWISE_DTYPE_F8E5M2: u32 = 13;
pub const RANKWISE_DTYPE_BOOL: u32 = 14;

pub const RANKWISE_REDUCTION_SUM: u32 = 0;
pub const RANKWISE_REDUCTION_PROD: u32 = 1;
pub const RANKWISE_REDUCTION_MIN: u32 = 2;
pub const RANKWISE_REDUCTION_MAX: u32 = 3;
pub const RANKWISE_REDUCTION_AVG: u32 = 4;
/// Since 1.1. A plugin gets this and the later reductions only where its info's `capabilities` list them.
pub const RANKWISE_REDUCTION_BIT_AND: u32 = 5;
pub const RANKWISE_REDUCTION_BIT_OR: u32 = 6;
pub const RANKWISE_REDUCTION_BIT_XOR: u32 = 7;
pub const RANKWISE_REDUCTION_PREMUL_SUM: u32 = 8;

/// The backend detects mismatched calls itself. If ranks disagree about a launch, it fails on all of
/// them, and none gets wrong data. A launch also fails if a rank that it needs has destroyed its
/// communicator.
pub const RANKWISE_FLAG_COMPARES_CALLS: u64 = 1;

/// The communicator is one direction of a link: it has two members, and only carries transfers from
/// rank 0 to rank 1.
pub const RANKWISE_INIT_LINK: u64 = 1;

pub const RANKWISE_LOG_ERROR: u32 = 1;
pub const RANKWISE_LOG_WARN: u32 = 2;
pub const RANKWISE_LOG_INFO: u32 = 3;
pub const RANKWISE_LOG_DEBUG: u32 = 4;
pub const RANKWISE_LOG_TRACE: u32 = 5;

/// Bytes or UTF-8 text, with no terminator. If `len` is 0, `ptr` may be null.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseBytes {
    pub ptr: *const u8,
    pub len: usize,
}

/// The details of a failure.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseError {
    pub size: usize,
    pub kind: RankwiseStatus,
    /// The cause, and how to fix it. Name ranks only in `ranks`, which the host translates to global
    /// ranks.
    pub message: RankwiseBytes,
    /// The ranks at fault, in the communicator's numbering.
    pub ranks: *const usize,
    pub rank_count: usize,
    /// The status code of the vendor's library, or null.
    pub vendor_code: *const i64,
}

/// Receives the details of a failure. Every call that can fail takes one as its last argument.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseReport {
    pub size: usize,
    /// Copies the error, and returns its kind for the call to return.
    pub fail: unsafe extern "C" fn(
        report: *mut RankwiseReport,
        error: *const RankwiseError,
    ) -> RankwiseStatus,
}

/// Says when to stop waiting for peers.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseDeadline {
    pub size: usize,
    /// The whole time allowed; `UINT64_MAX` if there is no limit.
    pub timeout_ns: u64,
    /// Call it every few milliseconds while waiting, and return its failure.
    pub check: unsafe extern "C" fn(
        deadline: *const RankwiseDeadline,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
}

/// A communicator's keys, for use after `create` has returned.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseRetainedStore {
    pub size: usize,
    pub set: unsafe extern "C" fn(
        store: *const RankwiseRetainedStore,
        key: RankwiseBytes,
        value: RankwiseBytes,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
    /// Waits for the key for up to `timeout_ns`, which may be 0. If it is not set by then, the value's
    /// `ptr` is null. A value lasts until `release`.
    pub wait: unsafe extern "C" fn(
        store: *const RankwiseRetainedStore,
        key: RankwiseBytes,
        timeout_ns: u64,
        value: *mut RankwiseBytes,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
    /// The last call on this handle.
    pub release: unsafe extern "C" fn(store: *const RankwiseRetainedStore),
}

/// A key-value store that only the members of one new communicator see.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseStore {
    pub size: usize,
    pub set: unsafe extern "C" fn(
        store: *const RankwiseStore,
        key: RankwiseBytes,
        value: RankwiseBytes,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
    /// Waits for the key, or the deadline. The value lasts as long as the store.
    pub wait: unsafe extern "C" fn(
        store: *const RankwiseStore,
        key: RankwiseBytes,
        value: *mut RankwiseBytes,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
    /// Since 1.1. Gives a handle to the same keys that lasts until it is released.
    pub retain: Option<
        unsafe extern "C" fn(
            store: *const RankwiseStore,
            retained: *mut *const RankwiseRetainedStore,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
}

/// Collects a backend's dump.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseDump {
    pub size: usize,
    /// Copies one entry.
    pub put:
        unsafe extern "C" fn(dump: *mut RankwiseDump, key: RankwiseBytes, value: RankwiseBytes),
}

/// One accelerator. Its functions are those of the `DeviceRuntime` trait, and any thread may call
/// them. Only `retain`, `release`, `bind`, `is_per_thread` and `is_capturing` may be null.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseDevice {
    pub size: usize,
    /// The first argument of each function.
    pub context: *mut c_void,
    /// The family of hardware, such as "cuda".
    pub kind: RankwiseBytes,
    pub ordinal: usize,
    /// A name for the physical device that is the same in every process.
    pub uuid: RankwiseBytes,
    /// `retain` and `release` count references. This struct is valid while a reference is held.
    pub retain: Option<unsafe extern "C" fn(context: *mut c_void)>,
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    pub bind: Option<
        unsafe extern "C" fn(context: *mut c_void, report: *mut RankwiseReport) -> RankwiseStatus,
    >,
    pub is_per_thread:
        Option<unsafe extern "C" fn(context: *mut c_void, stream: *mut c_void) -> bool>,
    pub allocate: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            bytes: usize,
            stream: *mut c_void,
            ptr: *mut *mut c_void,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
    pub free: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            ptr: *mut c_void,
            stream: *mut c_void,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
    pub upload: RankwiseCopy,
    pub download: RankwiseCopy,
    pub copy: RankwiseCopy,
    pub create_stream: RankwiseCreateHandle,
    pub destroy_stream: Option<unsafe extern "C" fn(context: *mut c_void, stream: *mut c_void)>,
    pub create_event: RankwiseCreateHandle,
    pub destroy_event: Option<unsafe extern "C" fn(context: *mut c_void, event: *mut c_void)>,
    pub record: RankwiseOrder,
    pub wait: RankwiseOrder,
    pub is_done: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            event: *mut c_void,
            is_done: *mut bool,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
    /// Whether work in that stream is captured into a graph instead of being run. May be null.
    pub is_capturing:
        Option<unsafe extern "C" fn(context: *mut c_void, stream: *mut c_void) -> bool>,
}

/// A device's `upload`, `download` or `copy`.
pub type RankwiseCopy = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
        stream: *mut c_void,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
>;

/// A device's `create_stream` or `create_event`.
pub type RankwiseCreateHandle = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        handle: *mut *mut c_void,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
>;

/// A device's `record`, which is like cuEventRecord, or `wait`, which is like cuStreamWaitEvent.
pub type RankwiseOrder = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        event: *mut c_void,
        stream: *mut c_void,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
>;

/// Operations that a backend implements for just these types and reductions.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseCapability {
    /// Bit `1 << RANKWISE_OP_*` for each operation.
    pub ops: u64,
    /// Bit `1 << RANKWISE_DTYPE_*` for each element type.
    pub dtypes: u64,
    /// Bit `1 << RANKWISE_REDUCTION_*` for each reduction. Only operations that reduce look at it.
    pub reductions: u64,
}

/// A set of calls that a backend offers besides the standard operations.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseExtensionInfo {
    pub name: RankwiseBytes,
    /// Each version has all the calls of those before it, unchanged.
    pub version: u32,
}

/// An open backend's name and capabilities. `name` and `version` are required; the rest may be empty.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseInfo {
    pub size: usize,
    pub name: RankwiseBytes,
    /// The version, maker and path of the library that moves the data.
    pub version: RankwiseBytes,
    pub vendor: RankwiseBytes,
    pub library: RankwiseBytes,
    /// The kind of device whose memory it works on; empty for the host.
    pub device_kind: RankwiseBytes,
    /// Bit `1 << RANKWISE_OP_*` for each collective that it implements for all the types and reductions of
    /// version 1.0. All backends implement transfers of those types.
    pub ops: u64,
    /// The keys of the hints that it understands.
    pub hints: *const RankwiseBytes,
    pub hint_count: usize,
    /// `RANKWISE_FLAG_*` bits.
    pub flags: u64,
    /// Since 1.1. What it implements besides `ops`.
    pub capabilities: *const RankwiseCapability,
    pub capability_count: usize,
    /// Since 1.1.
    pub extensions: *const RankwiseExtensionInfo,
    pub extension_count: usize,
    /// Since 1.1. The C type of the handle that it lends to applications, such as "ncclComm_t".
    pub native_handle: RankwiseBytes,
    /// Since 1.1. A layer copies this from the backend that it wraps, and any other backend leaves it 0.
    /// The ranks of a group are compared on it.
    pub wrapped_hash: u64,
}

/// One of the user's tuning hints.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseHint {
    pub key: RankwiseBytes,
    pub value: RankwiseBytes,
}

/// Describes a communicator to be made. All its members have reached the rendezvous.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseInit {
    pub size: usize,
    pub name: RankwiseBytes,
    pub rank: usize,
    /// Each member's global rank, which is its rank in the whole job.
    pub members: *const usize,
    pub member_count: usize,
    /// Null for host memory. Retain it to keep it past the call.
    pub device: *const RankwiseDevice,
    pub hints: *const RankwiseHint,
    pub hint_count: usize,
    pub store: *const RankwiseStore,
    pub deadline: *const RankwiseDeadline,
    /// Since 1.1. This machine's IPv4 or IPv6 address that reaches the job's store, as text; or empty.
    pub local_address: RankwiseBytes,
    /// Since 1.1. `RANKWISE_INIT_*` bits.
    pub flags: u64,
    /// Since 1.1. How long a rank may be silent before the job counts it as lost; 0 if unknown.
    pub heartbeat_timeout_ns: u64,
}

/// One rank's arguments to `split` or `shrink`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseSplit {
    pub size: usize,
    /// The communicator that this rank joins; null if none.
    pub child: *const RankwiseInit,
    /// The rank in the parent of each of the child's members.
    pub parent_ranks: *const usize,
    pub deadline: *const RankwiseDeadline,
}

/// Elements in the communicator's kind of memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseBuffer {
    pub ptr: *mut c_void,
    pub count: usize,
    /// One of `RANKWISE_DTYPE_*`.
    pub dtype: u32,
}

/// How a buffer is divided among the ranks. The parts lie back to back, in rank order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseParts {
    /// Null if the parts are even; otherwise each rank's number of elements.
    pub counts: *const usize,
    /// The number of elements in an even part, or else the length of `counts`. In an uneven
    /// gather or scatter, that length is 0 on every rank but the root.
    pub count: usize,
}

/// A send or a receive. Between two ranks, the n-th send matches the n-th receive.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseTransfer {
    pub is_send: bool,
    pub peer: usize,
    pub buffer: RankwiseBuffer,
    /// A hash of the transfer's description, which is equal at both ends if they agree.
    pub fingerprint: u64,
}

/// One call of an extension, apart from its buffers.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseExtensionCall {
    pub size: usize,
    pub extension: RankwiseBytes,
    pub name: RankwiseBytes,
    /// The arguments that are the same on all ranks. They need not be aligned.
    pub arguments: RankwiseBytes,
    /// The arguments that differ between ranks.
    pub local_arguments: RankwiseBytes,
    /// Whether the buffers' lengths may differ between ranks.
    pub is_uneven: bool,
}

/// The application's code that wants a communicator's native handle.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseNativeCall {
    pub size: usize,
    /// Call it once, on the thread that called `launch`, and return its failure. Until it returns, the
    /// handle must stay valid even after an abort.
    pub run: unsafe extern "C" fn(
        call: *const RankwiseNativeCall,
        handle: *mut c_void,
        stream: *mut c_void,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
}

/// One validated operation. Fields that it has no use for are empty.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseLaunch {
    pub size: usize,
    /// One of `RANKWISE_OP_*`.
    pub op: u32,
    /// One of `RANKWISE_REDUCTION_*`.
    pub reduction: u32,
    pub root: usize,
    /// A broadcast has its one buffer in both `input` and `output`.
    pub input: RankwiseBuffer,
    pub output: RankwiseBuffer,
    pub input_parts: RankwiseParts,
    pub output_parts: RankwiseParts,
    /// The sends and receives of `RANKWISE_OP_TRANSFERS`, which must progress together.
    pub transfers: *const RankwiseTransfer,
    pub transfer_count: usize,
    pub sequence: u64,
    /// A hash of the call's description, which is equal on all ranks that agree about a collective.
    pub fingerprint: u64,
    pub deadline: *const RankwiseDeadline,
    pub stream: *mut c_void,
    /// Since 1.1. What this rank multiplies its input by in `RANKWISE_REDUCTION_PREMUL_SUM`, or null.
    pub premul_factor: *const f64,
    /// Since 1.1. The call of `RANKWISE_OP_EXTENSION`.
    pub extension_call: *const RankwiseExtensionCall,
    /// Since 1.1. The call of `RANKWISE_OP_NATIVE`.
    pub native_call: *const RankwiseNativeCall,
    /// Since 1.1. The source line of the application's call.
    pub file: RankwiseBytes,
    pub line: usize,
    /// Since 1.1. The call's label. Its `ptr` is null if there is none.
    pub label: RankwiseBytes,
    /// Since 1.1. The collectives of `RANKWISE_OP_COALESCED`. Each has the stream and the deadline of this launch.
    pub calls: *const *const RankwiseLaunch,
    pub call_count: usize,
}

/// Memory from a plugin's `alloc`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseRegisteredMemory {
    /// The host sets it, and the plugin leaves it as it is.
    pub size: usize,
    /// Aligned to 64 bytes; or null, to have the host allocate ordinary memory.
    pub ptr: *mut c_void,
    pub bytes: usize,
    /// The argument of `free`.
    pub context: *mut c_void,
    /// The host calls it once, before `close`. The communicator may have been freed by then.
    pub free: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

/// The functions that the host program offers. This table lasts as long as the process, and any
/// thread may use it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwiseHost {
    pub size: usize,
    /// Whether messages of a `RANKWISE_LOG_*` level are enabled.
    pub is_logged: unsafe extern "C" fn(level: u32) -> bool,
    pub log: unsafe extern "C" fn(level: u32, source: RankwiseBytes, message: RankwiseBytes),
    /// Since 1.1. Gives a table through which a plugin can wrap any backend of the host. Its `open` takes a
    /// backend string, such as "shm". With `is_composed`, its backends also take all that the host can
    /// compose for them.
    pub backends: Option<unsafe extern "C" fn(is_composed: bool) -> *const RankwisePlugin>,
}

/// A plugin's `split` or `shrink`. It gives a communicator that is made from some members of `parent`,
/// or null if this rank joins none.
pub type RankwiseDerive = Option<
    unsafe extern "C" fn(
        backend: *mut c_void,
        parent: *mut c_void,
        split: *const RankwiseSplit,
        comm: *mut *mut c_void,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
>;

/// A plugin's `destroy` or `health`.
pub type RankwiseCommCall = Option<
    unsafe extern "C" fn(
        backend: *mut c_void,
        comm: *mut c_void,
        report: *mut RankwiseReport,
    ) -> RankwiseStatus,
>;

/// What a plugin offers: the methods of the `CommBackend` trait. It lasts as long as the process.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RankwisePlugin {
    pub size: usize,
    /// `library` is the part after the colon in "name:/path", or empty. `*backend` starts as null.
    pub open: Option<
        unsafe extern "C" fn(
            library: RankwiseBytes,
            backend: *mut *mut c_void,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
    /// The result lasts until `close`.
    pub info: Option<unsafe extern "C" fn(backend: *mut c_void) -> *const RankwiseInfo>,
    pub create: Option<
        unsafe extern "C" fn(
            backend: *mut c_void,
            init: *const RankwiseInit,
            comm: *mut *mut c_void,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
    pub launch: Option<
        unsafe extern "C" fn(
            backend: *mut c_void,
            comm: *mut c_void,
            launch: *const RankwiseLaunch,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
    /// Shuts a communicator down normally, without freeing it.
    pub destroy: RankwiseCommCall,
    /// Makes stuck calls fail. It returns at once, and may be called at any time until `free`.
    pub abort: Option<unsafe extern "C" fn(backend: *mut c_void, comm: *mut c_void)>,
    /// The last call on a communicator, whether or not it was destroyed or aborted.
    pub free: Option<unsafe extern "C" fn(backend: *mut c_void, comm: *mut c_void)>,
    /// The last call on a backend. This entry and all later ones may be null, or beyond `size`.
    pub close: Option<unsafe extern "C" fn(backend: *mut c_void)>,
    pub health: RankwiseCommCall,
    pub dump: Option<
        unsafe extern "C" fn(
            backend: *mut c_void,
            comm: *mut c_void,
            dump: *mut RankwiseDump,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
    pub split: RankwiseDerive,
    pub shrink: RankwiseDerive,
    /// Gives a device and one reference to it, or null if the backend works on host memory.
    pub device: Option<
        unsafe extern "C" fn(
            backend: *mut c_void,
            ordinal: usize,
            device: *mut *const RankwiseDevice,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
    /// Since 1.1. Sets whether `peer` is already inside the receive that matches this rank's next send to it.
    /// Returns false if the backend can never tell.
    pub is_recv_posted: Option<
        unsafe extern "C" fn(
            backend: *mut c_void,
            comm: *mut c_void,
            peer: usize,
            is_posted: *mut bool,
        ) -> bool,
    >,
    /// Since 1.1. Allocates at least `bytes` of registered memory. `*memory` starts as zeros, but for its `size`.
    pub alloc: Option<
        unsafe extern "C" fn(
            backend: *mut c_void,
            comm: *mut c_void,
            bytes: usize,
            deadline: *const RankwiseDeadline,
            memory: *mut RankwiseRegisteredMemory,
            report: *mut RankwiseReport,
        ) -> RankwiseStatus,
    >,
}
