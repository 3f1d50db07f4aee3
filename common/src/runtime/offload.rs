//! Runs CPU-heavy work on rayon's threads, so that it does not block the async threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use tokio::sync::oneshot;

/// Smaller work runs in place, because it takes less time than waking another thread.
const MIN_OFFLOAD_BYTES: usize = 16 << 10;

/// Runs `work`, which processes about `bytes` bytes, without blocking the async threads that serve
/// reads. If `work` panics, the caller panics in the same way.
pub async fn offload<T, F>(bytes: usize, work: F) -> T
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    if bytes < MIN_OFFLOAD_BYTES {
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
