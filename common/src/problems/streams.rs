//! The problems of streams and their routes.

use super::{Context, Kind, Problem};
use crate::{
    config::duration::format_seconds,
    streams::{RouteStatus, StreamState, StreamStatus},
};

pub(super) fn find(context: &Context<'_>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (name, stream) in &context.overview.streams {
        problems.extend(parked(context, name, stream));
        if let Some(problem) = stream_failure(context, name, stream) {
            problems.push(problem.alert_if(context.has_max_age_flag()));
            continue;
        }
        for (route_name, route) in &stream.routes {
            problems.extend(route_problem(context, &format!("{name}.{route_name}"), route));
        }
    }
    problems
}

fn stream_failure(context: &Context<'_>, name: &str, stream: &StreamStatus) -> Option<Problem> {
    if stream.state == StreamState::Stopped {
        let route_error = || stream.routes.values().find_map(|route| route.error.as_deref());
        let cause = stream.error.as_deref().or_else(route_error).unwrap_or("No process runs it.");
        let problem =
            Problem::new(Kind::StreamFailing, format!("The stream {name} has stopped"), cause)
                .advise("Its targets get no changes. Start it again.")
                .suggest(context.commands.general("stream -c FILE"));
        return Some(problem);
    }
    let title = format!("The stream {name} is failing");
    Some(failing(context, title, stream.error.as_ref()?))
}

fn route_problem(context: &Context<'_>, name: &str, route: &RouteStatus) -> Option<Problem> {
    if let Some(error) = &route.error {
        let problem = failing(context, format!("The route {name} is failing"), error);
        return Some(problem.alert_if(context.has_max_age_flag()));
    }
    if let Some(count @ 1..) = route.differences {
        let title = format!("The target of {name} differs from its source");
        let cause = format!("the last verify left {count} differing");
        let problem = Problem::new(Kind::TargetDiffers, title, cause)
            .advise("Compare them again, and repair the target.")
            .suggest(context.commands.with_flags("verify", name, " -c FILE --repair"));
        return Some(problem.alert_if(context.has_max_age_flag()));
    }

    // The lag is rounded up, so that any part of a second beyond the limit counts.
    let lag_seconds = route.alert_lag_seconds().ceil() as u64;
    context.is_lagging(lag_seconds).then(|| {
        let title = format!("The route {name} lags by {}", format_seconds(lag_seconds));
        Problem::new(Kind::RouteLagging, title, format!("Its backlog is {}.", route.backlog))
            .advise("If this lasts, see whether its target is slow, or its `rate` is too low.")
            .alert_if(context.exceeds_max_age_flag(lag_seconds))
    })
}

fn failing(context: &Context<'_>, title: String, cause: &str) -> Problem {
    Problem::new(Kind::StreamFailing, title, cause)
        .advise("It keeps trying. Remove the cause, and check its source and its targets.")
        .suggest(context.commands.general("check -c FILE"))
}

fn parked(context: &Context<'_>, name: &str, stream: &StreamStatus) -> Option<Problem> {
    (stream.parked > 0).then(|| {
        let title = format!("The stream {name} has {} parked", stream.parked);
        Problem::new(Kind::Parked, title, "Some changes could not be read or delivered.")
            .advise("See why, and then retry or drop them.")
            .suggest(context.commands.general("parked -c FILE list"))
            .alert_if(context.has_max_age_flag())
    })
}
