//! A socket that knows when its client has stalled, at the cost of one store per read and write.

use std::{
    io::{
        IoSlice, {self},
    },
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::sleep,
};

/// How long a client may take over a whole request, or leave an answer untouched.
const STALLED: Duration = Duration::from_secs(10);
/// How long a connection may stay unused. It is longer than load balancers keep theirs.
const IDLE: Duration = Duration::from_secs(650);
const TICK: Duration = Duration::from_secs(2);

/// The low bit tells whether the client owes something: the rest of a request, or reading.
/// The other bits count the writes, which are the only progress that matters.
const OWING: u32 = 1;

pub(super) struct Socket {
    stream: TcpStream,
    state: Arc<AtomicU32>,
}

impl Socket {
    /// The socket, and a future that ends when its client has stalled or is long gone.
    pub(super) fn watched(stream: TcpStream) -> (Self, impl Future<Output = ()>) {
        let state = Arc::new(AtomicU32::new(OWING));
        let socket = Self { stream, state: state.clone() };
        let stalled = async move {
            let (mut last, mut unchanged) = (OWING, Duration::ZERO);
            while unchanged < if last & OWING == 0 { IDLE } else { STALLED } {
                sleep(TICK).await;
                let now = state.load(Relaxed);
                unchanged = if now == last { unchanged + TICK } else { Duration::ZERO };
                last = now;
            }
        };
        (socket, stalled)
    }

    /// One task has both the socket and its watcher, so a load and a store suffice.
    fn update(&self, change: impl Fn(u32) -> u32) {
        self.state.store(change(self.state.load(Relaxed)), Relaxed);
    }

    fn note_write<T>(&self, written: Poll<T>) -> Poll<T> {
        self.update(|state| {
            if written.is_ready() { (state | OWING).wrapping_add(1) } else { state | OWING }
        });
        written
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(task, buffer);
        if read.is_ready() {
            self.update(|state| state | OWING);
        }
        read
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(task, bytes);
        self.note_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(task, slices);
        self.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
