use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use snapsync_stream::{Comparison, Difference, Verdict, verify};

use super::App;
use crate::{
    args::VerifyArgs,
    exit::Failure,
    output::{plural, printable},
};

/// How many differences the JSON result lists. It counts them all.
const LISTED: usize = 10_000;

pub(super) async fn run(
    app: &App<'_>,
    VerifyArgs { route, repair, since }: VerifyArgs,
) -> Result<(), Failure> {
    let ((stream, route), config) = app.route(&route)?;
    if repair {
        app.may_write(stream, route)?;
    }
    let (host, progress) =
        (app.host(app.redis()), app.output.counter("comparing", "{human_pos} rows read"));
    let (mut comparison, mut differences) = (Comparison::default(), Vec::new());
    (comparison.repair, comparison.since) = (repair, since);
    let report = |difference: Difference| match app.output.is_json() {
        true if differences.len() < LISTED => differences.push(difference),
        true => {}
        false => {
            _ = progress.suspend(|| app.output.result(&(), || printable(&difference.to_string())))
        }
    };
    let show = async {
        loop {
            progress.set_position(comparison.progress.load(Relaxed));
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let verdict = tokio::select! {
        verdict = verify(&host, (stream, route), config, &comparison, report) => verdict?,
        never = show => never,
    };
    progress.finish_and_clear();
    #[derive(serde::Serialize)]
    struct Shown<'a> {
        route: &'a str,
        #[serde(flatten)]
        verdict: Verdict,
        differences: Vec<Difference>,
    }
    app.output.result(&Shown { route: route.as_str(), verdict, differences }, || {
        format!("{route}: {}", describe(&verdict))
    })?;
    match verdict.left() {
        0 => Ok(()),
        left if repair => Err(Failure::attention(format!(
            "{} left: see `snapsync parked list`",
            plural(left, "difference")
        ))),
        left => Err(Failure::attention(format!(
            "{}: mend them with --repair",
            plural(left, "difference")
        ))),
    }
}

fn describe(
    Verdict { checked, missing, extra, different, repaired, unsettled, .. }: &Verdict,
) -> String {
    let further = [(repaired, "repaired"), (unsettled, "changing too fast to tell")]
        .into_iter()
        .filter(|(count, _)| **count > 0);
    let further: String = further.map(|(count, what)| format!(", {count} {what}")).collect();
    format!(
        "{} checked, {missing} missing, {extra} extra, {different} different{further}",
        plural(*checked, "row")
    )
}
