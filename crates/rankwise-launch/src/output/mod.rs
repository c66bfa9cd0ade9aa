//! Relays the ranks' output to the launcher's, so that the lines of different ranks do not mix.
//!
//! Each rank has a channel to each [`Destination`], with a thread that runs its [`Relay`]. If stdout and
//! stderr are the same file they are one destination, which keeps a rank's writes to them in order.

mod channel;
mod destination;
mod file;
mod relay;

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use rankwise_backend::{Error, ErrorKind, Result};

use self::channel::Channel;
use self::destination::Destination;
use self::file::{FirstLoss, OutputFile};
use self::relay::Relay;

#[derive(Clone, Debug)]
pub struct OutputOptions {
    pub relay: bool,
    pub tag: bool,
    pub log_dir: Option<PathBuf>,
    /// Takes the place of this process's stdout.
    pub stdout: Option<Arc<File>>,
}

pub struct OutputRelays {
    options: OutputOptions,
    ranks: usize,
    stdout: Arc<Destination>,
    /// It is `None` if it is the same file as stdout.
    stderr: Option<Arc<Destination>>,
    first_loss: Arc<FirstLoss>,
    /// Each relay holds a clone, so the reference count says how many are running.
    has_job_ended: Arc<AtomicBool>,
    channels: Vec<RelayedChannel>,
}

struct RelayedChannel {
    /// Its relay owns it.
    reader: Weak<File>,
    destination: Arc<Destination>,
}

impl OutputRelays {
    pub fn new(options: &OutputOptions, ranks: usize) -> Result<Self> {
        let first_loss = Arc::<FirstLoss>::default();
        let open = |name: &str, descriptor: &dyn AsFd| {
            // Rust's own handles would buffer, and would take a file that cannot be written for success.
            let file = descriptor.as_fd().try_clone_to_owned();
            let file = file.map_err(|cause| Error::system(format_args!("use {name}"), cause))?;
            Ok::<_, Error>(OutputFile::new(name.into(), file.into(), &first_loss))
        };
        let stdout = match &options.stdout {
            Some(file) => open("stdout", file)?,
            None => open("stdout", &io::stdout())?,
        };
        let stderr = open("stderr", &io::stderr())?;
        let stderr = if stderr.is_same_as(&stdout) { None } else { Some(stderr) };
        let destination = |file| Arc::new(Destination::new(file, options.tag));
        Ok(Self {
            options: options.clone(),
            ranks,
            stdout: destination(stdout),
            stderr: stderr.map(destination),
            first_loss,
            has_job_ended: Arc::default(),
            channels: Vec::new(),
        })
    }

    /// Has the output of `command` relayed as that of `rank`.
    pub fn connect(&mut self, rank: usize, command: &mut Command) -> Result<()> {
        let OutputOptions { relay, tag, log_dir, .. } = &self.options;
        if !relay && !tag && log_dir.is_none() {
            return Ok(());
        }
        let log = log_dir.as_ref().map(|folder| self.open_log(folder, rank)).transpose()?;
        self.start_relays(rank, command, log)
            .map_err(|cause| Error::system("relay a rank's output", cause))
    }

    fn open_log(&self, folder: &Path, rank: usize) -> Result<Arc<OutputFile>> {
        let path = folder.join(format!("rank-{rank}.log"));
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::options().create(true).append(true).open(&path));
        let file = file.map_err(|cause| {
            let message =
                format!("cannot write {}: {cause}; choose another folder", path.display());
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        Ok(Arc::new(OutputFile::new(path.display().to_string(), file, &self.first_loss)))
    }

    fn start_relays(
        &mut self,
        rank: usize,
        command: &mut Command,
        log: Option<Arc<OutputFile>>,
    ) -> io::Result<()> {
        let stdout = self.start_relay(rank, Arc::clone(&self.stdout), log.clone())?;
        let stderr = match self.stderr.clone() {
            Some(destination) => self.start_relay(rank, destination, log)?,
            None => stdout.try_clone()?,
        };
        command.stdout(stdout).stderr(stderr);
        Ok(())
    }

    /// Returns the end that the rank writes to.
    fn start_relay(
        &mut self,
        rank: usize,
        destination: Arc<Destination>,
        log: Option<Arc<OutputFile>>,
    ) -> io::Result<File> {
        let Channel { reader, writer } = Channel::like(destination.file())?;
        let reader = Arc::new(reader);
        self.channels.push(RelayedChannel {
            reader: Arc::downgrade(&reader),
            destination: Arc::clone(&destination),
        });
        let has_job_ended = Arc::clone(&self.has_job_ended);
        // On a terminal, stdio writes whole lines.
        let holds_cut_lines = self.ranks > 1 && !reader.is_terminal();
        let relay = Relay { rank, reader, destination, holds_cut_lines, log, has_job_ended };
        rankwise_util::thread::spawn("output", move || relay.run())?;
        Ok(writer)
    }

    /// Gives the ranks' terminals the size that the launcher's has now.
    pub fn copy_window_size(&self) {
        for RelayedChannel { reader, destination } in &self.channels {
            if let Some(reader) = reader.upgrade() {
                channel::copy_window_size(destination.file(), &reader);
            }
        }
    }

    /// From now on, a relay ends when it has emptied its channel.
    pub fn mark_job_ended(&self) {
        self.has_job_ended.store(true, Ordering::Release);
    }

    pub fn are_finished(&self) -> bool {
        Arc::strong_count(&self.has_job_ended) == 1
    }

    /// Why output was lost, if any was.
    pub fn first_loss(&self) -> Option<String> {
        self.first_loss.get().cloned()
    }
}
