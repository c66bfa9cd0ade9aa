//! A stand-in for a broken network, which needs no root.

use std::sync::{Arc, OnceLock};

use rankwise_backend::{
    AnyBackend, CommBackend, Error, ErrorKind, Init, Launch, Layer, LayerComm, Layered, Result,
};

/// What one rank's backend makes of a cut.
#[derive(Clone, Copy, Debug)]
pub enum CutReport {
    /// It cannot reach any peer, as `tcp` finds on a rank that is cut off.
    AllUnreachable,
    /// It names this rank of the job, with this kind of error.
    Accuses(ErrorKind, usize),
}

/// A layer that fails every launch in this rank's groups once it has been [cut](Self::cut).
#[derive(Clone, Debug, Default)]
pub struct Cuttable {
    report: Arc<OnceLock<CutReport>>,
}

impl Cuttable {
    /// Puts this layer around `inner`.
    pub fn around(&self, inner: AnyBackend) -> AnyBackend {
        AnyBackend::new(Layered::new(self.clone(), inner))
    }

    /// From now on, launches fail as `report` says, and the peers' aborts do not get through.
    pub fn cut(&self, report: CutReport) {
        self.report.set(report).unwrap();
    }
}

/// A communicator's ranks.
#[derive(Debug)]
pub struct Membership {
    rank: usize,
    members: Vec<usize>,
    is_link: bool,
}

// SAFETY: it changes neither the communicators nor the info, and passes a launch on unchanged or not at all.
unsafe impl Layer for Cuttable {
    const NAME: &str = "cuttable";
    type State = Membership;

    fn open() -> Result<Self> {
        Ok(Self::default())
    }

    fn new_state(&self, init: &Init<'_>) -> Result<Membership> {
        Ok(Membership { rank: init.rank, members: init.members.to_vec(), is_link: init.is_link })
    }

    fn health(&self, inner: &AnyBackend, comm: &LayerComm<Membership>) -> Result<()> {
        if self.report.get().is_some() { Ok(()) } else { inner.health(&comm.inner) }
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<Membership>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let Membership { rank, members, is_link } = &comm.state;
        let peers = (0..members.len()).filter(|peer| peer != rank);
        // A link sends in the background, so chance would decide whether it or a group met the cut first.
        match self.report.get().filter(|_| !is_link) {
            // SAFETY: the caller meets the same conditions, and the launch is passed on unchanged.
            None => unsafe { inner.launch(&comm.inner, launch) },
            Some(CutReport::AllUnreachable) => {
                Err(Error::new(ErrorKind::Unreachable, "no route").with_ranks(peers))
            }
            Some(&CutReport::Accuses(kind, accused)) => {
                let accused = peers.filter(|&peer| members[peer] == accused);
                Err(Error::new(kind, "no route").with_ranks(accused))
            }
        }
    }
}
