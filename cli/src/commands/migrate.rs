use std::io::{IsTerminal, stdin};

use snapsync_common::switch::Phase;
use snapsync_stream::{Board, Migration, MigrationStatus, Name, Step};

use super::{App, probes};
use crate::{
    args::{MigrateAction, MigrateArgs},
    exit::Failure,
    output::{plural, printable},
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
    if let MigrateAction::Run { listen } = action {
        let board = Board::default();
        return tokio::select! {
            biased;
            failed = probes::serve(app, listen, vec![Box::new(board.clone())]) => failed,
            ended = migration.run(&board, app.shutdown) => Ok(ended?),
        };
    }
    let status = app.interruptible(act(&migration, action)).await?;
    app.output.result(&status, || describe(&name, &status))
}

async fn act(migration: &Migration, action: MigrateAction) -> Result<MigrationStatus, Failure> {
    let status = migration.status().await?;
    Ok(match action {
        MigrateAction::Run { .. } | MigrateAction::Status => status,
        MigrateAction::Advance { yes } => {
            if status.phase == Phase::New
                && status.blockers.is_empty()
                && !yes
                && !is_confirmed().await
            {
                return Err(Failure::attention(
                    "the next phase is done, from which there is no way back: confirm with --yes",
                ));
            }
            if status.phase == Phase::New && !status.blockers.is_empty() {
                return Err(Failure::attention(status.blockers.join("\n")));
            }
            migration.step(Step::Advance, status.epoch).await?
        }
        MigrateAction::Back => migration.step(Step::Back, status.epoch).await?,
        MigrateAction::Reads { percent, allow } => migration.move_reads(percent, allow).await?,
        MigrateAction::Forget { application } => migration.forget(&application).await?,
    })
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
    MigrationStatus { phase, reads, applications, verified, blockers, .. }: &MigrationStatus,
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
    let verified = verified.as_ref().map_or("not yet in this phase".into(), |verified| {
        format!(
            "{} checked, {} repaired, {} left",
            plural(verified.checked, "row"),
            verified.repaired,
            verified.left
        )
    });
    let next = match &blockers[..] {
        [] if *phase == Phase::Done => {
            return format!("{name}: done. Only the new tables are in use.");
        }
        [] => "Ready to advance.".into(),
        _ => blockers.iter().fold("To advance, it waits because".to_owned(), |text, blocker| {
            format!("{text}\n  - {}", printable(blocker))
        }),
    };
    format!(
        "{name}: in the phase {phase}\nReads: {reads}\nApplications: {applications}\nVerify: {verified}\n{next}"
    )
}
