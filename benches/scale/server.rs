//! A store in a process of its own, which prints its port and serves until its input closes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};

use rankwise::TcpServer;

const PYTORCH: &str = "
import socket, sys, torch.distributed as dist
listener = socket.create_server(('127.0.0.1', 0), backlog=65535)
port = listener.getsockname()[1]
store = dist.TCPStore('127.0.0.1', port, is_master=True, master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()";

pub fn serve() -> ExitCode {
    let server = TcpServer::bind("127.0.0.1:0").unwrap();
    println!("{}", server.address().port());
    // The benchmark closes this pipe when it no longer needs the server.
    std::io::stdin().lines().count();
    ExitCode::SUCCESS
}

pub struct Server {
    process: Child,
    pub port: u16,
}

impl Server {
    pub fn ours() -> Self {
        Self::start(&mut Command::new(std::env::current_exe().unwrap()))
    }

    pub fn pytorchs(python: &str) -> Self {
        Self::start(Command::new(python).args(["-c", PYTORCH]))
    }

    fn start(command: &mut Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next();
        Self { process, port: line.unwrap().unwrap().parse().unwrap() }
    }

    /// The processor time of all its threads.
    pub fn seconds_used(&self) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
        let nanoseconds = |thread: std::fs::DirEntry| {
            let text = std::fs::read_to_string(thread.path().join("schedstat")).unwrap();
            text.split(' ').next().unwrap().parse::<f64>().unwrap()
        };
        threads.flatten().map(nanoseconds).sum::<f64>() / 1e9
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}
