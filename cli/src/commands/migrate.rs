use std::io::{IsTerminal, stdin};

use snapsync_common::{Clock, migration::Phase};
use snapsync_stream::{Board, Migration, MigrationStatus, Name, Step};

use super::{App, probes};
use crate::{
    args::{MigrateAction, MigrateArgs},
    exit::Failure,
    output::{plural, printable, span},
};

pub(super) async fn run(
    app: &App<'_>,
    MigrateArgs { name, action }: MigrateArgs,
) -> Result<(), Failure> {
    let unknown = || {
        Failure::input(format!(
            "there is no migration {name}: pass -c FILE, with a [migrations.{name}] section in it"
        ))
    };
    let config = app.config.migrations.get(&name).ok_or_else(unknown)?;
    let migration = Migration::new(&app.host(app.redis()), &name, config, &app.config.streams)?;
    if let MigrateAction::Run { listen, overwrite } = action {
        let board = Board::default();
        return tokio::select! {
            biased;
            failed = probes::serve(app, listen, vec![Box::new(board.clone())]) => failed,
            ended = migration.run(overwrite, &board, app.shutdown) => Ok(ended?),
        };
    }
    let status = app.interruptible(act(&migration, action)).await?;
    app.output.result(&status, || describe(&name, &status))
}

async fn act(migration: &Migration, action: MigrateAction) -> Result<MigrationStatus, Failure> {
    let status = migration.status().await?;
    Ok(match action {
        MigrateAction::Run { .. } | MigrateAction::Status => status,
        MigrateAction::Advance { phase, yes } => {
            take(migration, Step::Advance, status, phase, yes).await?
        }
        MigrateAction::Back { phase } => take(migration, Step::Back, status, phase, false).await?,
        MigrateAction::Reads { percent, allow } => migration.move_reads(percent, allow).await?,
        MigrateAction::Forget { application } => migration.forget(&application).await?,
    })
}

async fn take(
    migration: &Migration,
    step: Step,
    status: MigrationStatus,
    goal: Option<Phase>,
    yes: bool,
) -> Result<MigrationStatus, Failure> {
    let next = step.from(status.phase);
    match goal {
        Some(goal) if goal == status.phase => return Ok(status),
        Some(goal) if Some(goal) != next => {
            return Err(Failure::attention(format!(
                "the phase is {}, from which this step does not lead to {goal}",
                status.phase
            )));
        }
        _ => {}
    }
    if next == Some(Phase::Done) {
        if !status.blockers.is_empty() {
            return Err(Failure::attention(status.blockers.join("\n")));
        }
        if !yes && !is_confirmed().await {
            return Err(Failure::attention(
                "the next phase is done, from which there is no way back: confirm with --yes",
            ));
        }
    }
    Ok(migration.step(step, status.epoch).await?)
}

async fn is_confirmed() -> bool {
    if stdin().is_terminal() {
        eprint!(
            "The old table will no longer be kept up to date, and there is no way back. Go on? [y/N] "
        );
    }
    let answer = tokio::task::spawn_blocking(|| stdin().lines().next()).await;
    matches!(answer, Ok(Some(Ok(answer))) if matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

fn describe(
    name: &Name,
    MigrationStatus { phase, reads, applications, verified, one_sided, blockers, .. }: &MigrationStatus,
) -> String {
    let listed = if reads.allow.is_empty() {
        String::new()
    } else {
        format!(" and {}", plural(reads.allow.len() as u64, "listed id"))
    };
    let reads = match phase {
        Phase::Copy if *reads == Default::default() => "the old table".into(),
        Phase::Copy => {
            format!("the old table; in dual, {}%{listed} from the new ones", reads.percent)
        }
        Phase::Dual | Phase::Flipped => format!("{}%{listed} from the new tables", reads.percent),
        Phase::New | Phase::Done => "the new tables".into(),
    };
    let confirmed = applications.values().filter(|has_confirmed| **has_confirmed).count();
    let applications = match applications.len() {
        0 => "none has registered, so none would follow a change of phase".into(),
        count => format!("{confirmed} of {count} have confirmed"),
    };
    let mut verified = verified.as_ref().map_or("not yet in this phase".into(), |verified| {
        format!(
            "{} ago, {} checked, {} repaired, {} left",
            span(Clock::system().now().since(verified.time).as_secs()),
            plural(verified.checked, "row"),
            verified.repaired,
            verified.left
        )
    });
    if *one_sided > 0 {
        verified += &format!(
            "\nWarning: {} had been written on one side only. Unless applications have failed meanwhile, \
             something writes without following the switch.",
            plural(*one_sided, "row")
        );
    }
    let next = match &blockers[..] {
        [] if *phase == Phase::Done => {
            return format!("{name}: done. Only the new tables are in use.");
        }
        [] => "Ready to advance.".into(),
        _ if *phase == Phase::Done => blockers.join("\n"),
        _ => blockers.iter().fold("To advance, it waits because".to_owned(), |text, blocker| {
            format!("{text}\n  - {}", printable(blocker))
        }),
    };
    format!(
        "{name}: in the phase {phase}\nReads: {reads}\nApplications: {applications}\nVerify: {verified}\n{next}"
    )
}
