//! `migrate`: runs a migration, shows its status, or changes its phase.

use std::io::{IsTerminal, stdin};

use snapsync_common::{
    Clock,
    migration::{Phase, Reads},
};
use snapsync_stream::{Migration, MigrationStatus, MigrationStep, Name, StreamStatuses};
use tokio::task::spawn_blocking;

use super::{App, stream_progress::with_progress_bars};
use crate::{
    args::{MigrateAction, MigrateArgs},
    exit::Failure,
    output::{format_seconds, plural, printable},
    service::serve_probes,
};

pub(super) async fn run(app: &App<'_>, args: MigrateArgs) -> Result<(), Failure> {
    let MigrateArgs { name, action } = args;
    let Some(config) = app.config.migrations.get(&name) else {
        return Err(Failure::input(format!(
            "there is no migration {name}: pass -c FILE, with a [migrations.{name}] section in it"
        )));
    };
    let context = app.stream_context(app.redis());
    let migration = Migration::new(&context, &name, config, &app.config.streams)?;

    if let MigrateAction::Run { listen, overwrite } = action {
        let statuses = StreamStatuses::default();
        let probes = serve_probes(&app.config, listen, vec![Box::new(statuses.clone())]);
        let run = migration.run(overwrite, &statuses, app.shutdown);
        return tokio::select! {
            biased;
            failure = probes => failure,
            result = with_progress_bars(&statuses, run) => Ok(result?),
        };
    }
    let status = app.interruptible(perform(&migration, action)).await?;
    app.output.print(&status, || describe(&name, &status))
}

/// Performs any action except `run`, and returns the migration's status after it.
async fn perform(migration: &Migration, action: MigrateAction) -> Result<MigrationStatus, Failure> {
    let status = migration.status().await?;
    match action {
        MigrateAction::Run { .. } | MigrateAction::Status => Ok(status),
        MigrateAction::Advance { phase, yes, force } => {
            change_phase(
                migration,
                MigrationStep::Advance,
                status,
                phase,
                Overrides { skip_confirmation: yes, force },
            )
            .await
        }
        MigrateAction::Back { phase } => {
            change_phase(migration, MigrationStep::Back, status, phase, Overrides::default()).await
        }
        MigrateAction::Reads { percent, allow } => Ok(migration.move_reads(percent, allow).await?),
        MigrateAction::Forget { application } => {
            Ok(migration.forget_application(&application).await?)
        }
    }
}

/// The flags that let a step go ahead where it would otherwise stop.
#[derive(Default)]
struct Overrides {
    skip_confirmation: bool,
    force: bool,
}

/// Takes one step from the phase in `status`.
///
/// If `wanted_phase` is the current phase, it does nothing, so that the command is safe to repeat.
async fn change_phase(
    migration: &Migration,
    step: MigrationStep,
    status: MigrationStatus,
    wanted_phase: Option<Phase>,
    Overrides { skip_confirmation, force }: Overrides,
) -> Result<MigrationStatus, Failure> {
    let next_phase = step.next_phase(status.phase);
    if let Some(wanted_phase) = wanted_phase {
        if wanted_phase == status.phase {
            return Ok(status);
        }
        if Some(wanted_phase) != next_phase {
            return Err(Failure::attention(format!(
                "the phase is {}, from which this step does not lead to {wanted_phase}",
                status.phase
            )));
        }
    }
    if next_phase == Some(Phase::Done) {
        if !force && !status.blockers.is_empty() {
            return Err(Failure::attention(status.blockers.join("\n")));
        }
        if !skip_confirmation && !ask_for_confirmation().await {
            return Err(Failure::attention(
                "the next phase is done, from which there is no way back: confirm with --yes",
            ));
        }
    }
    Ok(migration.step(step, status.epoch, force).await?)
}

/// Reads one line from standard input, and returns whether it says yes.
async fn ask_for_confirmation() -> bool {
    if stdin().is_terminal() {
        eprint!(
            "The old table will no longer be kept up to date, and there is no way back. \
             Go on? [y/N] "
        );
    }
    let line = spawn_blocking(|| stdin().lines().next()).await;
    let Ok(Some(Ok(answer))) = line else { return false };
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}

fn describe(name: &Name, status: &MigrationStatus) -> String {
    if status.phase == Phase::Done && status.blockers.is_empty() {
        return format!("{name}: done. Only the new tables are in use.");
    }
    let mut lines = vec![
        format!("{name}: in the phase {}", status.phase),
        format!("Reads: {}", describe_reads(status.phase, &status.reads)),
        format!("Applications: {}", describe_applications(status)),
        format!("Verify: {}", describe_last_verify(status)),
    ];
    if status.one_sided > 0 {
        lines.push(format!(
            "Warning: {} had been written on one side only. Unless applications have failed \
             meanwhile, something writes without following the switch.",
            plural(status.one_sided, "row")
        ));
    }
    if status.kept > 0 {
        lines.push(format!(
            "Warning: after a flip, {} had been written in the old table alone, which was undone. \
             See the table snapsync_one_sided_rows.",
            plural(status.kept, "row")
        ));
    }
    let is_at_flip = matches!(status.phase, Phase::Dual | Phase::Flipped | Phase::New);
    if is_at_flip && status.applications.is_empty() {
        lines.push(
            "Warning: with no application, any write to the old table after the flip is undone."
                .into(),
        );
    }
    if status.blockers.is_empty() {
        lines.push("Ready to advance.".into());
    } else if status.phase == Phase::Done {
        lines.extend_from_slice(&status.blockers);
    } else {
        lines.push("To advance, it waits because".into());
        for blocker in &status.blockers {
            lines.push(format!("  - {}", printable(blocker)));
        }
    }
    lines.join("\n")
}

/// Returns which tables the applications read from.
fn describe_reads(phase: Phase, reads: &Reads) -> String {
    let mut moved = format!("{}%", reads.percent);
    if !reads.allow.is_empty() {
        moved += &format!(" and {}", plural(reads.allow.len() as u64, "listed id"));
    }
    match phase {
        Phase::Copy if *reads == Reads::default() => "the old table".into(),
        Phase::Copy => format!("the old table; in dual, {moved} from the new ones"),
        Phase::Dual | Phase::Flipped => format!("{moved} from the new tables"),
        Phase::New | Phase::Done => "the new tables".into(),
    }
}

fn describe_applications(status: &MigrationStatus) -> String {
    let total = status.applications.len();
    if total == 0 {
        return "none has registered, so none would follow a change of phase".into();
    }
    let confirmed = status.applications.values().filter(|has_confirmed| **has_confirmed).count();
    format!("{confirmed} of {total} have confirmed")
}

fn describe_last_verify(status: &MigrationStatus) -> String {
    let Some(verified) = &status.verified else { return "not yet in this phase".into() };
    let age = Clock::system().now().since(verified.time);
    format!(
        "{} ago, {} checked, {} repaired, {} left",
        format_seconds(age.as_secs()),
        plural(verified.checked, "row"),
        verified.repaired,
        verified.remaining
    )
}
