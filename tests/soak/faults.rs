//! Makes the planned fault happen, before a call or between its requests to the store.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwise::{DType, DeviceBuffer, Error, ErrorKind, ProcessGroup, ReduceOp, Result, Store};
use rankwise_tests::{CutReport, Cuttable, InterceptedStore, await_news, raise, wait_until};
use rustix::process::Signal;

use crate::plan::{Fault, Place, Plan};

/// Parts of the keys that only a rank's monitor writes for a derived group.
const MONITORS_KEYS: [&str; 3] = ["/heads/", "/departure/", "/left"];

pub struct Injector {
    /// It is `Fault::None` on all ranks but the culprit.
    fault: Fault,
    place: Place,
    after_requests: usize,
    other_ranks: Vec<usize>,
    countdown: Mutex<Option<Countdown>>,
    /// It goes around the backend in a job with a cut.
    pub network: Cuttable,
}

/// A fault that is waiting for its turn.
struct Countdown {
    requests_left: usize,
    group: ProcessGroup,
}

impl Injector {
    pub fn new(plan: &Plan, rank: usize) -> Self {
        Self {
            fault: if rank == plan.culprit { plan.fault } else { Fault::None },
            place: plan.place,
            after_requests: plan.after_requests,
            other_ranks: (0..plan.size).filter(|&other| other != rank).collect(),
            countdown: Mutex::default(),
            network: Cuttable::default(),
        }
    }

    /// The store that the rank must use.
    pub fn intercept(self: &Arc<Self>, store: Arc<dyn Store>) -> Arc<dyn Store> {
        let injector = Arc::clone(self);
        InterceptedStore::with_hook(store, move |key| {
            let is_of_derived_group =
                ["/color", "/[", "/link"].iter().any(|name| key.contains(name));
            if is_of_derived_group && !MONITORS_KEYS.iter().any(|part| key.contains(part)) {
                injector.count_request();
            }
        })
    }

    fn count_request(&self) {
        let mut countdown = self.countdown.lock().unwrap();
        if let Some(due) = countdown.take_if(|countdown| countdown.requests_left == 0) {
            drop(countdown);
            self.inject(&due.group).unwrap();
        } else if let Some(countdown) = &mut *countdown {
            countdown.requests_left -= 1;
        }
    }

    /// Injects the fault into `group`, if it is planned for `place`.
    pub fn before(&self, place: Place, group: &ProcessGroup) -> Result<()> {
        if place == self.place { self.inject(group) } else { Ok(()) }
    }

    /// Runs `call`. If the fault is planned for `place`, it happens during that, or else straight after.
    pub fn during<T>(
        &self,
        place: Place,
        group: &ProcessGroup,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if place != self.place || self.fault == Fault::NeverCalls {
            self.before(place, group)?;
            return call();
        }
        let countdown = Countdown { requests_left: self.after_requests, group: group.clone() };
        *self.countdown.lock().unwrap() = Some(countdown);
        let result = call();
        let is_still_due = self.countdown.lock().unwrap().take().is_some();
        if is_still_due {
            self.inject(group)?;
        }
        if self.fault == Fault::None {
            return result;
        }
        // Another thread may be about to inject it, and this one must not go on meanwhile.
        wait_until(|| self.fault == Fault::Abort && group.check().is_err());
        group.check().and(result)
    }

    fn inject(&self, group: &ProcessGroup) -> Result<()> {
        match self.fault {
            Fault::None => {}
            Fault::Mismatch => {
                let mut odd = DeviceBuffer::zeroed(group.device(), DType::U8, 100_001)?;
                group.all_reduce(&mut odd, ReduceOp::Max)?;
            }
            Fault::Kill => raise(Signal::KILL),
            Fault::KillAfter(delay) => {
                std::thread::spawn(move || {
                    std::thread::sleep(Duration::from_micros(delay));
                    raise(Signal::KILL);
                });
            }
            Fault::Exit => std::process::exit(3),
            Fault::Freeze => raise(Signal::STOP),
            Fault::NeverCalls => {
                await_news("has a result", self.other_ranks.iter().copied());
                // The others may all have timed out in groups that this rank is not in.
                group.check()?;
                let own_rank = group.members()[group.rank()];
                return Err(Error::new(ErrorKind::Timeout, "never called").with_ranks([own_rank]));
            }
            Fault::Abort => group.abort("on purpose"),
            Fault::Cut => self.network.cut(CutReport::AllUnreachable),
        }
        Ok(())
    }
}
