//! `retire`: removes what a stream keeps in its database and in Redis.

use serde_json::json;
use snapsync_stream::{Name, retire};

use super::App;
use crate::exit::Failure;

pub(super) async fn run(app: &App<'_>, stream: &Name) -> Result<(), Failure> {
    let Some(config) = app.require_streams()?.get(stream) else {
        return Err(Failure::input(format!("the config has no [streams.{stream}]")));
    };
    let steps = retire(&app.stream_context(app.redis()), stream, config).await?;
    let describe = || {
        let lines: Vec<_> = steps.iter().map(|step| format!("{stream}: {step}")).collect();
        lines.join("\n")
    };
    app.output.print(&json!({ "stream": stream, "steps": steps }), describe)
}
