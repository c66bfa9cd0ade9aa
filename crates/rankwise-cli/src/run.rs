//! `rankwise run`: starts the ranks of a program on this machine.

use std::ffi::OsString;

use rankwise::Result;
use rankwise_backend::__private::{INSTALL_DIR, program_folder};
use rankwise_launch::Job;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::job::parse_positive)]
    ranks: usize,
    /// Set RANKWISE_BACKEND in the ranks
    #[arg(long, value_name = "B")]
    backend: Option<OsString>,
    /// Let the other ranks run on after one has failed
    #[arg(long)]
    keep_going: bool,
    /// Put all ranks on GPU 0; nccl then goes through loopback sockets, and cuda-ipc stays fast
    #[arg(long)]
    share_gpu: bool,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(args: &Args) -> Result<bool> {
    let mut job = Job::new(&args.command[0], &args.command[1..], args.ranks)
        .keep_going(args.keep_going)
        .share_gpu(args.share_gpu);
    if let Some(backend) = &args.backend {
        job = job.env("RANKWISE_BACKEND", backend);
    }
    // The ranks should find the plugins that are installed beside this program, as `doctor` does.
    if let Some(folder) = program_folder() {
        job = job.env(INSTALL_DIR, folder);
    }
    crate::job::launch(job)
}
