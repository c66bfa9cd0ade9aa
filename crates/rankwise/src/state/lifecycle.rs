//! One group's life on one rank, as a state machine. It does no I/O and takes no lock.

#[cfg(test)]
mod tests;

use rankwise_backend::Error;

/// The states of a group, and every transition between them.
///
/// ```text
///             connected          begin_destroy              finish_destroy
/// Connecting ──────────▶ Active ──────────────▶ Destroying ───────────────▶ Destroyed
///     │                    │                        │
///     └────────────────────┼────────────────────────┘
///                          │ set_error
///                          ▼      set_root_cause               finish_dumps
///                        Failed ────────────────▶ Diagnosed ───────────────▶ Dumped
/// ```
///
/// | State | Means |
/// |---|---|
/// | `Connecting` | The backend is making its communicator. |
/// | `Active` | Operations can be launched. |
/// | `Destroying` | This rank has made its last call, and waits for the desync check and the backend. |
/// | `Destroyed` | The group has ended well. This is final. |
/// | `Failed` | An error has stopped all launches. It may be a mere effect of another rank's fault, so the application does not get it yet. |
/// | `Diagnosed` | The application gets the root cause from every call, and dumps are being written. |
/// | `Dumped` | The dumps are written too. This is final. |
///
/// A transition from any other state than the diagram shows does nothing. So the first error and the
/// first root cause stand, and threads may race to set them.
///
/// Three things run beside those states:
///
/// - **The backend's abort** starts exactly once, as soon as the group has both failed and connected.
///   Those two can happen in either order. `abort_returned` ends it. On a device it is *held* until
///   `allow_abort`, since it lets the stream go on with void data; see `monitor/abort_round.rs`.
/// - **Standby.** A link's direction is on standby until `leave_standby`, at its first transfer. No
///   caller depends on it before that, so neither the other ranks nor the log hear of its failure. It
///   stays `Failed` without a diagnosis until it is used, and `set_root_cause` takes it straight to
///   `Dumped`. `cancel_if_on_standby` takes it from `Connecting` or `Active` straight to `Destroyed`,
///   and aborts the backend as a failure does.
/// - **Release.** After `release`, the application has no more use for the group. The monitor forgets
///   it as soon as no failure is being handled.
#[derive(Clone, Debug)]
pub(crate) struct Lifecycle {
    phase: Phase,
    backend: BackendState,
    holds_abort: bool,
    is_on_standby: bool,
    is_released: bool,
    /// Set by `begin_destroy` or `cancel_if_on_standby`, and kept if the group fails afterwards.
    departure: Option<Departure>,
}

#[derive(Clone, Debug, PartialEq)]
enum Phase {
    Connecting,
    Active,
    Destroying,
    Destroyed,
    Failed(FirstError),
    Diagnosed { first: FirstError, root_cause: Error },
    Dumped { first: FirstError, root_cause: Error },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum BackendState {
    NotConnected,
    Connected,
    AbortHeld,
    Aborting,
    /// `CommBackend::abort` has returned. The library behind it may still be aborting.
    AbortReturned,
}

#[derive(Clone, Debug)]
struct Departure {
    /// The failure of another group that probably made this rank leave this one.
    after: Option<Error>,
}

/// The error that failed a group on this rank.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FirstError {
    pub error: Error,
    pub origin: ErrorOrigin,
    pub unix_ns: u64,
}

/// How this rank came by an error. Diagnosis weighs errors by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorOrigin {
    /// This rank knows why the group fails, as after a call of `abort`. Such an error outranks all
    /// symptoms in the diagnosis round, which still runs to tell the other ranks.
    Cause,
    /// This rank saw something go wrong, which may be an effect of another rank's fault.
    Symptom,
    /// It came from another rank or from the store. It is not this rank's own evidence, so this rank's
    /// report leaves it out.
    Relayed,
}

/// What the caller of a transition must do next, once it has let go of the lock.
#[derive(Debug, Default, PartialEq)]
#[must_use]
pub(super) struct Effects {
    /// The group has just failed, so the results of its unfinished operations are void.
    pub void_results: bool,
    /// Wake the monitor. It starts a diagnosis round, unless it knows the root cause already.
    pub wake_monitor: bool,
    /// Abort the backend, and then call `abort_returned`.
    pub start_abort: bool,
    /// Log this root cause and write the dumps, and then call `finish_dumps`.
    pub log_and_dump: Option<Error>,
}

// Transitions.
impl Lifecycle {
    pub fn new() -> Self {
        Self {
            phase: Phase::Connecting,
            backend: BackendState::NotConnected,
            holds_abort: false,
            is_on_standby: false,
            is_released: false,
            departure: None,
        }
    }

    pub fn on_standby() -> Self {
        Self { is_on_standby: true, ..Self::new() }
    }

    /// For a group on a device.
    pub fn with_held_abort(self) -> Self {
        Self { holds_abort: true, ..self }
    }

    pub(super) fn connected(&mut self) -> Effects {
        if self.backend != BackendState::NotConnected {
            return Effects::default();
        }
        self.backend = BackendState::Connected;
        if self.phase == Phase::Connecting {
            self.phase = Phase::Active;
            return Effects::default();
        }
        // The group has launched nothing, so there is no reason to hold the abort.
        self.holds_abort = false;
        Effects { start_abort: self.take_abort(), ..Effects::default() }
    }

    pub(super) fn begin_destroy(&mut self, after: Option<Error>) {
        if self.phase == Phase::Active {
            self.phase = Phase::Destroying;
            self.departure = Some(Departure { after });
        }
    }

    pub(super) fn finish_destroy(&mut self) {
        if self.phase == Phase::Destroying {
            self.phase = Phase::Destroyed;
        }
    }

    pub(super) fn set_error(&mut self, first: FirstError) -> Effects {
        if self.has_ended() {
            return Effects::default();
        }
        self.phase = Phase::Failed(first);
        Effects {
            void_results: true,
            wake_monitor: !self.is_on_standby,
            start_abort: self.take_abort(),
            log_and_dump: None,
        }
    }

    pub(super) fn set_root_cause(&mut self, root_cause: &Error) -> Effects {
        let Phase::Failed(first) = &self.phase else { return Effects::default() };
        self.phase = Phase::Diagnosed { first: first.clone(), root_cause: root_cause.clone() };
        if self.is_on_standby {
            self.finish_dumps();
            return Effects::default();
        }
        Effects { log_and_dump: Some(root_cause.clone()), ..Effects::default() }
    }

    pub(super) fn finish_dumps(&mut self) {
        if let Phase::Diagnosed { first, root_cause } = &self.phase {
            self.phase = Phase::Dumped { first: first.clone(), root_cause: root_cause.clone() };
        }
    }

    pub(super) fn allow_abort(&mut self) -> Effects {
        let is_held = self.is_abort_held();
        if is_held {
            self.backend = BackendState::Aborting;
        }
        Effects { start_abort: is_held, ..Effects::default() }
    }

    pub(super) fn abort_returned(&mut self) {
        if self.backend == BackendState::Aborting {
            self.backend = BackendState::AbortReturned;
        }
    }

    pub(super) fn leave_standby(&mut self) -> Effects {
        let has_failed_unheard = self.is_on_standby && matches!(self.phase, Phase::Failed(_));
        self.is_on_standby = false;
        Effects { wake_monitor: has_failed_unheard, ..Effects::default() }
    }

    pub(super) fn cancel_if_on_standby(&mut self, after: Option<Error>) -> Effects {
        if !self.is_on_standby || !matches!(self.phase, Phase::Connecting | Phase::Active) {
            return Effects::default();
        }
        self.phase = Phase::Destroyed;
        self.departure = Some(Departure { after });
        Effects { start_abort: self.take_abort(), ..Effects::default() }
    }

    pub(super) fn release(&mut self) {
        self.is_released = true;
    }

    /// Returns true to the one caller that has to abort the backend.
    fn take_abort(&mut self) -> bool {
        if self.backend != BackendState::Connected {
            return false;
        }
        let is_held = self.holds_abort && !self.is_on_standby;
        self.backend = if is_held { BackendState::AbortHeld } else { BackendState::Aborting };
        !is_held
    }
}

// Queries.
impl Lifecycle {
    /// Whether the group was destroyed or has failed.
    pub fn has_ended(&self) -> bool {
        !matches!(self.phase, Phase::Connecting | Phase::Active | Phase::Destroying)
    }

    pub fn is_destroyed(&self) -> bool {
        self.phase == Phase::Destroyed
    }

    pub fn first_error(&self) -> Option<&FirstError> {
        match &self.phase {
            Phase::Failed(first) | Phase::Diagnosed { first, .. } | Phase::Dumped { first, .. } => {
                Some(first)
            }
            _ => None,
        }
    }

    pub fn root_cause(&self) -> Option<&Error> {
        match &self.phase {
            Phase::Diagnosed { root_cause, .. } | Phase::Dumped { root_cause, .. } => {
                Some(root_cause)
            }
            _ => None,
        }
    }

    /// The best explanation of the failure so far: the root cause, or else the first error.
    pub fn failure(&self) -> Option<&Error> {
        self.root_cause().or(self.first_error().map(|first| &first.error))
    }

    pub fn needs_diagnosis(&self) -> bool {
        matches!(self.phase, Phase::Failed(_)) && !self.is_on_standby
    }

    pub fn needs_dumps(&self) -> bool {
        matches!(self.phase, Phase::Diagnosed { .. })
    }

    pub fn is_abort_held(&self) -> bool {
        self.backend == BackendState::AbortHeld
    }

    /// Whether a failure has yet to be diagnosed, its abort to start, or its dumps to be written.
    pub fn is_handling_failure(&self) -> bool {
        self.needs_diagnosis() || self.is_abort_held() || self.needs_dumps()
    }

    pub fn has_connected(&self) -> bool {
        self.backend != BackendState::NotConnected
    }

    pub fn is_aborting(&self) -> bool {
        self.backend == BackendState::Aborting
    }

    pub fn is_on_standby(&self) -> bool {
        self.is_on_standby
    }

    pub fn has_begun_destroy(&self) -> bool {
        self.departure.is_some()
    }

    /// The failure of another group that probably made this rank destroy this one.
    pub fn left_after(&self) -> Option<&Error> {
        self.departure.as_ref()?.after.as_ref()
    }

    pub fn has_made_last_call(&self) -> bool {
        self.has_begun_destroy() || self.is_released
    }

    /// Whether the monitor has nothing more to do for this group.
    pub fn can_be_forgotten(&self) -> bool {
        self.is_released && !self.is_handling_failure()
    }
}
