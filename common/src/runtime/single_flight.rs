use std::time::Duration;

use tokio::{sync::Mutex, time::Instant};

/// The last answer to a question that many tasks ask, so that one call serves them all.
#[derive(Debug)]
pub struct SingleFlight<T>(Mutex<Option<(Instant, T)>>);

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> SingleFlight<T> {
    /// An answer that was asked for after `moment`: the last one, or else that of `ask`.
    pub async fn since(&self, moment: Instant, ask: impl Future<Output = T>) -> T {
        let mut last = self.0.lock().await;
        match &*last {
            Some((asked, answer)) if *asked > moment => answer.clone(),
            _ => last.insert((Instant::now(), ask.await)).1.clone(),
        }
    }

    /// An answer that was asked for at most `age` ago.
    pub async fn within(&self, age: Duration, ask: impl Future<Output = T>) -> T {
        let now = Instant::now();
        self.since(now.checked_sub(age).unwrap_or(now), ask).await
    }
}
