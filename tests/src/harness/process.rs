use std::{
    fs,
    io::{BufRead, BufReader, pipe},
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use super::found;

/// A running program. Its output is kept, and shown if the test fails.
#[derive(Debug)]
pub struct Process {
    child: Child,
    title: String,
    /// Each line, with the moment at which it arrived.
    lines: Arc<Mutex<Vec<(Instant, String)>>>,
}

impl Process {
    /// Starts `command`.
    pub fn spawn(mut command: Command) -> Self {
        let (reader, writer) = pipe().unwrap();
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let child = command.spawn().unwrap_or_else(|error| {
            let program = command.get_program().display();
            panic!("cannot start {program}: {error}; `scripts/test` installs what is missing")
        });
        let lines = Arc::<Mutex<Vec<_>>>::default();
        let sink = lines.clone();
        thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                sink.lock().push((Instant::now(), String::from_utf8_lossy(&line).into()));
            }
        });
        let title = format!("{:?}", command.get_args().collect::<Vec<_>>());
        Self { child, title, lines }
    }

    /// The first line of output that holds `text`, and when it came.
    pub async fn says(&self, text: &str) -> (Instant, String) {
        let find = async || self.lines.lock().iter().find(|(_, line)| line.contains(text)).cloned();
        found(&format!("{} says {text:?}", self.title), find).await
    }

    /// Its output so far.
    pub fn log(&self) -> String {
        self.lines.lock().iter().map(|(_, line)| format!("{line}\n")).collect()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Ends it at once, as a power cut would.
    pub fn kill(&mut self) {
        let _gone_already = self.child.kill().and_then(|()| self.child.wait());
    }

    /// Ends it with a signal that it can act on, unless it has ended.
    pub fn stop_with(&mut self, signal: Signal) {
        if let Ok(None) = self.child.try_wait() {
            self.signal(signal);
            self.child.wait().unwrap();
        }
    }

    /// Waits for it to end, and gives its exit status.
    pub async fn exit(&mut self) -> Option<i32> {
        found("the process ends", async || self.child.try_wait().unwrap()).await.code()
    }

    /// Its resident memory in bytes.
    pub fn memory(&self) -> u64 {
        self.status_bytes("VmRSS:")
    }

    /// The same, once it has stopped computing. A node has work left after it starts to serve.
    pub async fn memory_at_rest(&self) -> u64 {
        let at_rest = async || {
            let before = self.cpu_time();
            tokio::time::sleep(Duration::from_millis(100)).await;
            (self.cpu_time().saturating_sub(before) < Duration::from_millis(5))
                .then(|| self.memory())
        };
        found("the process is at rest", at_rest).await
    }

    /// Its highest resident memory since it started, or since this was last called.
    pub fn peak_memory(&self) -> u64 {
        let peak = self.status_bytes("VmHWM:");
        fs::write(format!("/proc/{}/clear_refs", self.child.id()), "5").unwrap();
        peak
    }

    /// The CPU time that its threads have used.
    pub fn cpu_time(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        let stats =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        Duration::from_nanos(
            stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum(),
        )
    }

    fn status_bytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        kib.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let lines = self.lines.lock();
            eprintln!("--- the last output of {}", self.title);
            lines[lines.len().saturating_sub(25)..].iter().for_each(|(_, l)| eprintln!("{l}"));
        }
    }
}
