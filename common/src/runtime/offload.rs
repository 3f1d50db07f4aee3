//! Runs CPU-heavy work on rayon's threads, so that it does not block the async threads.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

use tokio::sync::oneshot;

/// Smaller work runs in place, because it takes less time than waking another thread.
const MIN_OFFLOAD_BYTES: usize = 16 << 10;

thread_local! {
    static NEVER_OFFLOADS: Cell<bool> = const { Cell::new(false) };
}

/// Makes [`offload`] run all work of this thread in place. A simulation needs that, because its
/// clock would run ahead while another thread works.
#[cfg(feature = "testing")]
pub fn never_offload_from_this_thread() {
    NEVER_OFFLOADS.set(true);
}

/// Runs `work`, which processes about `bytes` bytes, without blocking the async threads that serve
/// reads. If `work` panics, the caller panics in the same way.
pub async fn offload<T, F>(bytes: usize, work: F) -> T
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    if bytes < MIN_OFFLOAD_BYTES || NEVER_OFFLOADS.get() {
        return work();
    }
    let (sender, receiver) = oneshot::channel();
    rayon::spawn(move || {
        let result = catch_unwind(AssertUnwindSafe(work));
        // Sending fails only if the caller has stopped waiting.
        let _ = sender.send(result);
    });
    match receiver.await.expect("rayon runs every job") {
        Ok(output) => output,
        Err(panic) => resume_unwind(panic),
    }
}
