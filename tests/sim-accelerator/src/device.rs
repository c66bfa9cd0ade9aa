//! The simulated device.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_backend::{DeviceId, DeviceRuntime, Error, ErrorKind, Event, Result, Stream};

/// Names a different stream on each thread, as CUDA's per-thread stream does.
pub const PER_THREAD: Stream = Stream(std::ptr::without_provenance_mut(2));

type Task = Box<dyn FnOnce() + Send>;
type Table<K, V> = LazyLock<Mutex<HashMap<K, V>>>;
/// Set when a stream gets to one particular record of an event.
type Reached = Arc<OnceLock<()>>;

type RecordHook = Box<dyn FnOnce() -> Result<()>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StreamKey {
    ordinal: usize,
    stream: Stream,
}

// Like a driver's, these tables belong to the process.
static STREAMS: Table<StreamKey, Sender<Task>> = LazyLock::new(Mutex::default);
static EVENTS: Table<Event, Reached> = LazyLock::new(Mutex::default);
static ALLOCATIONS: Table<usize, Layout> = LazyLock::new(Mutex::default);

static CAPTURING: Mutex<Vec<Stream>> = Mutex::new(Vec::new());

thread_local! {
    static BEFORE_NEXT_RECORD: Cell<Option<RecordHook>> = const { Cell::new(None) };
}

fn new_handle() -> *mut c_void {
    static NEXT: AtomicUsize = AtomicUsize::new(16);
    std::ptr::without_provenance_mut(NEXT.fetch_add(1, Ordering::Relaxed))
}

fn new_stream() -> Sender<Task> {
    let (sender, tasks) = mpsc::channel::<Task>();
    // Streams differ in speed, so that a missing wait shows whichever way it points.
    let delay = Duration::from_micros(20 + 40 * (new_handle().addr() as u64 % 3));
    std::thread::spawn(move || {
        for task in tasks {
            std::thread::sleep(delay);
            task();
        }
    });
    sender
}

fn no_such(what: &str) -> Error {
    Error::new(ErrorKind::Device, format!("the simulated device has no such {what}"))
}

/// One simulated device.
#[derive(Clone, Copy, Debug)]
pub struct SimDevice(pub DeviceId);

impl SimDevice {
    /// Runs `task` on `stream`, as a kernel would run.
    pub fn enqueue(self, stream: Stream, task: impl FnOnce() + Send + 'static) -> Result<()> {
        thread_local!(static OWN: Sender<Task> = new_stream());
        let key = self.key(stream);
        let task = Box::new(task);
        let sent = match stream {
            PER_THREAD => OWN.with(|own| own.send(task)),
            Stream::DEFAULT => STREAMS.lock().entry(key).or_insert_with(new_stream).send(task),
            _ => STREAMS.lock().get(&key).ok_or_else(|| no_such("stream"))?.send(task),
        };
        sent.map_err(|_| Error::new(ErrorKind::Device, "a task on the simulated device panicked"))
    }

    /// Records what `calls` put in `stream`, as a graph that can run once.
    pub fn capture(self, stream: Stream, calls: impl FnOnce()) -> Box<dyn FnOnce() + Send> {
        let key = self.key(stream);
        let (recorder, tasks) = mpsc::channel::<Task>();
        let real = STREAMS.lock().insert(key, recorder);
        CAPTURING.lock().push(stream);
        calls();
        CAPTURING.lock().retain(|&other| other != stream);
        if let Some(real) = real {
            STREAMS.lock().insert(key, real);
        }
        Box::new(move || tasks.into_iter().for_each(|task| task()))
    }

    /// Makes this thread's next record of an event run `hook` first. The hook may block or fail.
    pub fn before_next_record(hook: impl FnOnce() -> Result<()> + 'static) {
        BEFORE_NEXT_RECORD.set(Some(Box::new(hook)));
    }

    /// Whether an allocation starts at `address`, and its free has not been queued.
    pub fn is_allocated(address: usize) -> bool {
        ALLOCATIONS.lock().contains_key(&address)
    }

    fn key(self, stream: Stream) -> StreamKey {
        StreamKey { ordinal: self.0.ordinal(), stream }
    }

    fn refuse_capture(stream: Stream) -> Result<()> {
        if CAPTURING.lock().contains(&stream) { Err(no_such("event in a capture")) } else { Ok(()) }
    }

    fn latest_record(event: Event) -> Result<Reached> {
        EVENTS.lock().get(&event).cloned().ok_or_else(|| no_such("event"))
    }
}

// SAFETY: a stream runs its tasks in order, and an event is done only when its own task has run.
unsafe impl DeviceRuntime for SimDevice {
    fn id(&self) -> DeviceId {
        self.0
    }

    fn uuid(&self) -> Result<String> {
        Ok(format!("simulated {}", self.0))
    }

    fn is_per_thread(&self, stream: Stream) -> bool {
        stream == PER_THREAD
    }

    unsafe fn is_capturing(&self, stream: Stream) -> bool {
        CAPTURING.lock().contains(&stream)
    }

    unsafe fn allocate(&self, bytes: usize, _: Stream) -> Result<*mut u8> {
        let layout = Layout::from_size_align(bytes, 64).map_err(|_| no_such("size"))?;
        // SAFETY: the size must not be zero, and `allocate` has the same rule for its caller.
        let ptr = unsafe { alloc::alloc_zeroed(layout) };
        ALLOCATIONS.lock().insert(ptr.expose_provenance(), layout);
        Ok(ptr)
    }

    unsafe fn free(&self, ptr: *mut u8, stream: Stream) -> Result<()> {
        let address = ptr.addr();
        let layout = ALLOCATIONS.lock().remove(&address).ok_or_else(|| no_such("allocation"))?;
        // SAFETY: the table shows that `allocate` made it with this layout. The caller promises that
        // no work uses it once the stream has got here.
        self.enqueue(stream, move || unsafe {
            std::hint::black_box(address as *mut u8).write_bytes(0xdd, layout.size());
            alloc::dealloc(address as *mut u8, layout);
        })
    }

    unsafe fn upload(&self, to: *mut u8, from: &[u8], stream: Stream) -> Result<()> {
        let to = to as usize;
        let from = from.to_vec();
        // SAFETY: the caller keeps `to` valid for that many bytes until the stream has got here, and
        // the source is a new vector, which cannot overlap it.
        self.enqueue(stream, move || unsafe {
            (to as *mut u8).copy_from(from.as_ptr(), from.len())
        })
    }

    unsafe fn download(&self, to: &mut [u8], from: *const u8, stream: Stream) -> Result<()> {
        // SAFETY: both must be valid until the stream has made the copy. The caller promises that of
        // `from`, and `to` stays borrowed until the wait below has returned.
        unsafe { self.copy(to.as_mut_ptr(), from, to.len(), stream) }?;
        let (done, wait) = mpsc::channel::<()>();
        self.enqueue(stream, move || drop(done))?;
        let _ = wait.recv();
        Ok(())
    }

    unsafe fn copy(
        &self,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        let to = to as usize;
        let from = from as usize;
        // SAFETY: the caller keeps both valid for `bytes` bytes until the stream has got here.
        self.enqueue(stream, move || unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) })
    }

    fn create_stream(&self) -> Result<Stream> {
        let stream = Stream(new_handle());
        STREAMS.lock().insert(self.key(stream), new_stream());
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: Stream) {
        STREAMS.lock().remove(&self.key(stream));
    }

    fn create_event(&self) -> Result<Event> {
        let event = Event(new_handle());
        EVENTS.lock().insert(event, Arc::new(().into()));
        Ok(event)
    }

    unsafe fn destroy_event(&self, event: Event) {
        EVENTS.lock().remove(&event);
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        Self::refuse_capture(stream)?;
        if let Some(hook) = BEFORE_NEXT_RECORD.take() {
            hook()?;
        }
        let reached = Reached::default();
        *EVENTS.lock().get_mut(&event).ok_or_else(|| no_such("event"))? = Arc::clone(&reached);
        self.enqueue(stream, move || *reached.get_or_init(|| ()))
    }

    unsafe fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        Self::refuse_capture(stream)?;
        let reached = Self::latest_record(event)?;
        self.enqueue(stream, move || *reached.wait())
    }

    unsafe fn is_done(&self, event: Event) -> Result<bool> {
        Ok(Self::latest_record(event)?.get().is_some())
    }
}
