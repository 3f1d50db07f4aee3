use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use tokio::sync::oneshot;

/// Work on fewer bytes than this ends sooner than another thread wakes up.
const INLINE_BYTES: usize = 16 << 10;

/// Computes on about `bytes` bytes without holding up the async threads, which serve reads.
pub async fn offload<T, F>(bytes: usize, work: F) -> T
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    if bytes < INLINE_BYTES {
        return work();
    }
    let (sender, receiver) = oneshot::channel();
    rayon::spawn(move || drop(sender.send(catch_unwind(AssertUnwindSafe(work)))));
    match receiver.await.expect("rayon runs every job") {
        Ok(output) => output,
        Err(panic) => resume_unwind(panic),
    }
}
