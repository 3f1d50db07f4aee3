//! Real servers and processes on loopback, in temporary folders. Each stops when it is dropped.

mod certificates;
mod database;
mod env;
mod interceptor;
mod node;
mod process;
mod proxy;
mod rabbit;
mod redis;
mod search;

use std::{
    fs::Permissions,
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::PermissionsExt,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tempfile::TempDir;
use tokio::time::{Instant, sleep};

pub use self::{
    certificates::Certificates,
    database::{Database, Engine},
    env::{Run, TestEnv},
    interceptor::{Call, InterceptedStore, Interceptor},
    node::{Answer, Node},
    process::{Process, Signal},
    proxy::{Proxy, ProxyFault},
    rabbit::Rabbit,
    redis::Redis,
    search::Search,
};

/// How long anything may take before it counts as never. Generous, for a busy machine.
const PATIENCE: Duration = Duration::from_secs(240);

/// The user `nobody`, for servers that refuse to run as root.
const NOBODY: u32 = 65534;

/// Waits until `probe` yields something.
pub async fn found<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for this: {what}");
        sleep(Duration::from_millis(10)).await;
    }
}

/// Waits until `condition` holds.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    found(what, async || condition().await.then_some(())).await;
}

/// A port that is free, and that nothing else takes while a server on it restarts.
///
/// It lies below the range that the system hands out, and this process never picks it twice.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..20_000).into());
    loop {
        let port = 10_000 + (NEXT.fetch_add(1, Relaxed) % 20_000) as u16;
        if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() {
            return port;
        }
    }
}

/// A temporary folder that a server which runs as another user can enter.
fn open_folder() -> TempDir {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap()
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
