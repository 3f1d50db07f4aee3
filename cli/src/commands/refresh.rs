//! `refresh`: makes a route read some or all of its rows again, and deliver them.

use serde_json::json;
use snapsync_stream::{AdminRequest, RefreshScope, StreamStatuses};

use super::{App, app::SelectedRoute, stream_progress::with_progress_bars};
use crate::{
    args::RefreshArgs,
    exit::Failure,
    output::{plural, spinner},
};

pub(super) async fn run(app: &App<'_>, args: RefreshArgs) -> Result<(), Failure> {
    let SelectedRoute { stream, route, stream_config } = app.select_route(&args.route)?;
    app.require_writable(stream, route)?;

    let keys = args.scope.key;
    let tenants = args.scope.tenant;
    let (description, scope) = if !keys.is_empty() {
        (plural(keys.len() as u64, "key"), RefreshScope::Keys(keys))
    } else if !tenants.is_empty() {
        (plural(tenants.len() as u64, "tenant"), RefreshScope::Tenants(tenants))
    } else {
        ("all keys".into(), RefreshScope::All)
    };

    let context = app.stream_context(app.redis());
    let progress = spinner("refreshing", "");
    let request = AdminRequest::Refresh { route: route.clone(), scope };
    let statuses = StreamStatuses::default();
    let submit = request.submit_and_wait(&context, stream, stream_config, &statuses);
    with_progress_bars(&statuses, submit).await?;
    progress.finish_and_clear();

    let json = json!({ "stream": stream, "route": route, "outcome": "refreshed" });
    app.output.print(&json, || format!("{route}: refreshed {description}"))
}
