//! Catches the signals that a shell, a terminal or a scheduler may send to the launcher.

use std::io;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{
    SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGUSR1,
    SIGUSR2, SIGWINCH, SIGXCPU, c_int, sigset_t,
};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::iterator::{Handle, SignalsInfo};

/// After a job, these no longer end the process.
const ALWAYS_CAUGHT: [c_int; 2] = [SIGINT, SIGTERM];

/// A shell ignores these in `$(...)`. The ranks would inherit that, and then get an error from the terminal
/// in place of the signal at which the launcher lends it to them.
const CAUGHT_EVEN_IF_IGNORED: [c_int; 2] = [SIGTTIN, SIGTTOU];

/// One of these that is ignored, as SIGHUP is under `nohup`, stays ignored in the launcher and the ranks.
const CAUGHT_UNLESS_IGNORED: [c_int; 10] =
    [SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGURG, SIGWINCH, SIGTSTP, SIGCONT];

/// A handler cannot be removed again. So between jobs, it takes the signal's default action.
struct Listeners {
    count: usize,
    no_job_is_running: Arc<AtomicBool>,
}

/// The first job fills this.
static LISTENERS: Mutex<Option<Listeners>> = Mutex::new(None);

pub struct ReceivedSignal {
    pub signal: Signal,
    /// The terminal sends its signals with no sender.
    pub sender: Option<Pid>,
}

/// Listens for signals on a thread, until it is dropped.
pub struct SignalListener {
    handle: Handle,
}

impl SignalListener {
    pub fn start(on_signal: impl Fn(ReceivedSignal) + Send + 'static) -> io::Result<Self> {
        let mut listeners = LISTENERS.lock();
        let listeners = match &mut *listeners {
            Some(listeners) => listeners,
            none => none.insert(Listeners::keep_default_actions()?),
        };
        let optional =
            CAUGHT_UNLESS_IGNORED.into_iter().filter(|&signal| handler_of(signal) != libc::SIG_IGN);
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(
            optional.chain(ALWAYS_CAUGHT).chain(CAUGHT_EVEN_IF_IGNORED),
        )?;
        let handle = signals.handle();
        rankwise_util::thread::spawn("signal", move || {
            for info in signals.forever() {
                // SAFETY: this reads an integer of a `siginfo_t` that the kernel has filled. That is the
                // sender for a signal from `kill`, and 0 for one from the terminal.
                let sender = Pid::from_raw(unsafe { info.si_pid() }.max(0));
                if let Some(signal) = Signal::from_named_raw(info.si_signo) {
                    on_signal(ReceivedSignal { signal, sender });
                }
            }
        })?;
        listeners.set_count(listeners.count + 1);
        Ok(Self { handle })
    }
}

impl Drop for SignalListener {
    fn drop(&mut self) {
        self.handle.close();
        if let Some(listeners) = &mut *LISTENERS.lock() {
            listeners.set_count(listeners.count - 1);
        }
    }
}

impl Listeners {
    fn keep_default_actions() -> io::Result<Self> {
        let no_job_is_running = Arc::new(AtomicBool::new(true));
        for signal in CAUGHT_UNLESS_IGNORED.into_iter().chain(CAUGHT_EVEN_IF_IGNORED) {
            if handler_of(signal) == libc::SIG_DFL {
                signal_hook::flag::register_conditional_default(
                    signal,
                    Arc::clone(&no_job_is_running),
                )?;
            }
        }
        Ok(Self { count: 0, no_job_is_running })
    }

    fn set_count(&mut self, count: usize) {
        self.count = count;
        self.no_job_is_running.store(count == 0, Ordering::SeqCst);
    }
}

fn handler_of(signal: c_int) -> libc::sighandler_t {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action, the call only fills `action`, for which all zeros are valid too.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction
    }
}

/// Stops this process as `signal` would without a handler, and returns when it is continued.
///
/// Unlike SIGSTOP, that does nothing if no shell is there to continue it.
pub fn stop_this_process(signal: Signal) {
    let default = MaybeUninit::<libc::sigaction>::zeroed();
    let mut handler = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: an action of all zeros is the default one, and the last call puts back what the first read.
    unsafe {
        libc::sigaction(signal.as_raw(), default.as_ptr(), handler.as_mut_ptr());
        libc::raise(signal.as_raw());
        libc::sigaction(signal.as_raw(), handler.as_ptr(), ptr::null_mut());
    }
}

pub fn own_process_group() -> Option<Pid> {
    process_group_of(rustix::process::getpid())
}

/// Returns `None` if the process has ended, or if its group has no id in this PID namespace, which rustix
/// does not allow for.
pub fn process_group_of(process: Pid) -> Option<Pid> {
    // SAFETY: `getpgid` takes no pointer.
    Pid::from_raw(unsafe { libc::getpgid(process.as_raw_pid()) }.max(0))
}

pub fn all_signals() -> sigset_t {
    let mut signals = MaybeUninit::zeroed();
    // SAFETY: `sigfillset` fills the set that it is given.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        signals.assume_init()
    }
}

/// Runs `work` while this thread gets no signals.
pub fn with_all_blocked<T>(work: impl FnOnce() -> T) -> T {
    let mut earlier = all_signals();
    // SAFETY: both pointers are to sets.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &all_signals(), &mut earlier) };
    let result = work();
    // SAFETY: the pointer is to the set that the call above has filled.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &earlier, ptr::null_mut()) };
    result
}
