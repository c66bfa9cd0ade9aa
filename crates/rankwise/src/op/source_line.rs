//! The line of an application's source that a call is attributed to.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering};

use parking_lot::Mutex;
use rankwise_util::ProcessLocal;

/// The lowest bit of the address is set if it is that of a [`RunTimeLine`].
const IS_RUN_TIME: usize = 1;

/// Each line that was given at run time, by file and number. None is freed, since records refer to them.
static RUN_TIME_LINES: ProcessLocal<Mutex<HashMap<&'static str, LinesOfFile>>> =
    ProcessLocal::new();

type LinesOfFile = BTreeMap<u32, &'static RunTimeLine>;

#[derive(Clone, Copy, PartialEq, Hash)]
struct RunTimeLine {
    file: &'static str,
    line: u32,
}

const _: () = assert!(align_of::<RunTimeLine>() > IS_RUN_TIME);
const _: () = assert!(align_of::<Location<'_>>() > IS_RUN_TIME);

/// A `&'static Location` or a `&'static RunTimeLine`. It is one word, so that the flight recorder can store
/// it with one atomic write.
#[derive(Clone, Copy)]
pub(crate) struct SourceLine(NonNull<()>);

// SAFETY: it stands for a shared reference to data that never changes.
unsafe impl Send for SourceLine {}
// SAFETY: as above.
unsafe impl Sync for SourceLine {}

impl SourceLine {
    /// The nearest line outside the chain of `#[track_caller]` functions.
    #[inline]
    #[track_caller]
    pub fn caller() -> Self {
        Location::caller().into()
    }

    /// A line of a program in another language.
    pub fn at_run_time(file: &str, line: u32) -> Self {
        let mut files = RUN_TIME_LINES.get().lock();
        let file: &'static str = match files.get_key_value(file) {
            Some((&known, _)) => known,
            None => file.to_owned().leak(),
        };
        let lines = files.entry(file).or_default();
        let kept =
            *lines.entry(line).or_insert_with(|| Box::leak(RunTimeLine { file, line }.into()));
        Self(NonNull::from(kept).cast().map_addr(|address| address | IS_RUN_TIME))
    }

    #[inline]
    pub fn file(self) -> &'static str {
        self.read().file
    }

    #[inline]
    pub fn line(self) -> u32 {
        self.read().line
    }

    #[inline]
    fn read(self) -> RunTimeLine {
        let pointer = self.0.as_ptr();
        if pointer.addr() & IS_RUN_TIME == 0 {
            // SAFETY: a pointer without the bit was made from a `&'static Location`.
            let location = unsafe { &*pointer.cast::<Location<'static>>() };
            return RunTimeLine { file: location.file(), line: location.line() };
        }
        let pointer = pointer.map_addr(|address| address & !IS_RUN_TIME);
        // SAFETY: a pointer with the bit was made from a `&'static RunTimeLine`.
        unsafe { *pointer.cast::<RunTimeLine>() }
    }
}

impl From<&'static Location<'static>> for SourceLine {
    #[inline]
    fn from(location: &'static Location<'static>) -> Self {
        Self(NonNull::from(location).cast())
    }
}

/// One line may have several `Location`s, as when it is inlined in several places.
impl PartialEq for SourceLine {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || self.read() == other.read()
    }
}

impl Eq for SourceLine {}

impl Hash for SourceLine {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.read().hash(state);
    }
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file(), self.line())
    }
}

impl fmt::Debug for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A [`SourceLine`] that one thread writes while others read it.
#[derive(Debug, Default)]
pub(crate) struct AtomicSourceLine(AtomicPtr<()>);

impl AtomicSourceLine {
    /// A reader must see the contents of a line that was made at run time, hence the ordering.
    #[inline]
    pub fn store(&self, line: SourceLine) {
        self.0.store(line.0.as_ptr(), Ordering::Release);
    }

    /// Returns `None` before the first store.
    pub fn load(&self) -> Option<SourceLine> {
        NonNull::new(self.0.load(Ordering::Acquire)).map(SourceLine)
    }
}
