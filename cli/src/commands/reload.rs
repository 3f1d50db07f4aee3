//! Follows the config file, when it changes or on SIGHUP.

use std::time::Duration;

use tokio::{
    fs,
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use super::App;
use crate::{config::Config, exit::Failure};

/// The text is compared, because editors and Kubernetes replace a file in ways that hide from
/// file events and times.
const POLL: Duration = Duration::from_millis(500);

/// Has each new config applied. It ends only if it cannot start.
pub(super) async fn follow(app: &App<'_>, apply: impl Fn(Config)) -> Result<(), Failure> {
    let mut hangups = signal(SignalKind::hangup()).map_err(Failure::service)?;
    let Some(file) = &app.config.file else { return std::future::pending().await };
    let mut applied = Some(file.text.clone());
    let mut seen = applied.clone();
    loop {
        let is_asked = timeout(POLL, hangups.recv()).await.is_ok();
        let text = fs::read_to_string(&file.path).await.ok();
        // A file that is still being written may parse, with half its datasets.
        let has_settled = std::mem::replace(&mut seen, text.clone()) == text;
        if is_asked || has_settled && text != applied {
            applied = text;
            match reload(&file.path, &file.text) {
                Ok(config) => {
                    apply(config);
                    tracing::info!("reloaded {}", file.path.display());
                }
                Err(failure) => tracing::error!("the old config stays: {}", failure.message),
            }
        }
    }
}

fn reload(path: &std::path::Path, first_text: &str) -> Result<Config, Failure> {
    let (config, first) = (Config::load(path)?, Config::from_text(path, first_text)?);
    if config.datasets.is_empty() && config.streams.is_empty() {
        return Err(Failure::input(format!("{} has no datasets and no streams", path.display())));
    }
    if !config.starts_like(&first) {
        tracing::warn!(
            "only [datasets] and [streams] are reloaded; the other changes need a restart"
        );
    }
    Ok(config)
}
