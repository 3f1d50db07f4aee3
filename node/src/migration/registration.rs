//! An application's calls to the store during a migration: joining, confirming and leaving.

use std::{collections::BTreeMap, time::Duration};

use snapsync_common::{
    DatasetName, Version,
    migration::{ApplicationRegistry, ApplicationStatus, SWITCH_TTL, Switch},
};

use super::{CHECK_IN_INTERVAL, NoSwitch};
use crate::{Node, upstream::protocol::StoreRequest};

/// The most applications in one migration.
const MAX_APPLICATIONS: usize = 1000;
/// How long the store must have been running before an application may join. In this time, every
/// running application checks in several times.
const MIN_STORE_UPTIME: Duration = CHECK_IN_INTERVAL.saturating_mul(4);

/// One application's name in one migration, with the means to check in under that name.
#[derive(Clone, Debug)]
pub(crate) struct Registration {
    node: Node,
    migration: DatasetName,
    application: DatasetName,
}

impl Registration {
    pub(crate) fn new(node: &Node, migration: &str, application: &str) -> Result<Self, NoSwitch> {
        Ok(Self {
            node: node.clone(),
            migration: migration.parse()?,
            application: application.parse()?,
        })
    }

    /// Returns how long the application may use `switch`, counted from when it asked for it.
    ///
    /// There is no limit if the switch lists the application, because the migration then waits.
    pub(crate) fn switch_ttl(&self, switch: &Switch) -> Option<Duration> {
        if switch.applications.contains(&self.application) { None } else { Some(SWITCH_TTL) }
    }

    /// Confirms an epoch, and returns the switch with the version of its dataset.
    ///
    /// `confirmed` is 0 when the application joins. `since` is the lowest version to accept, or
    /// `None` if the caller has read none before. The switch is read from the store, because the
    /// node's own copy may be of any age. Behind a relay, the whole call is therefore passed up.
    pub(crate) async fn check_in(
        &self,
        confirmed: u64,
        since: Option<Version>,
    ) -> Result<(Switch, Version), NoSwitch> {
        let dataset = Switch::dataset(&self.migration)?;
        let served_version = self
            .node
            .uncounted_snapshot(dataset.as_str())
            .map_or(Version(0), |snapshot| snapshot.version());
        let min_version = served_version.max(since.unwrap_or_default());
        let has_seen_switch = since.is_some() || served_version > Version(0);
        if let Some(upstreams) = &self.node.state.services.upstreams {
            let request = StoreRequest::CheckIn {
                migration: self.migration.clone(),
                application: self.application.clone(),
                confirmed,
                since: has_seen_switch.then_some(min_version),
            };
            return upstreams.forward::<Option<_>>(request).await?.ok_or(NoSwitch::Unknown);
        }
        let applications = self.applications()?;
        let stored = Switch::read(&*self.node.state.services.source, &dataset, min_version).await?;

        if confirmed == 0 {
            let statuses = applications.read().await?;
            let Some((switch, _)) = &stored else { return Err(NoSwitch::Unknown) };
            let node_registry =
                self.node.state.services.registry.as_ref().ok_or_else(only_reads)?;
            let store_uptime = node_registry.uptime().await?;
            check_can_join(&self.application, switch.epoch, &statuses, store_uptime)?;
        }

        // The application writes its status even if Redis has gone back to an earlier state. That
        // status then warns the applications that try to join.
        if stored.is_some() || has_seen_switch {
            self.write_status(Some(confirmed)).await?;
        }
        match stored {
            Some((switch, version)) if switch.epoch >= confirmed => Ok((switch, version)),
            _ => Err(NoSwitch::Unknown),
        }
    }

    /// Tells the migration that the application has left. An unknown application writes nothing.
    pub(crate) async fn leave(&self) -> Result<(), NoSwitch> {
        if let Some(upstreams) = &self.node.state.services.upstreams {
            let migration = self.migration.clone();
            let application = self.application.clone();
            return Ok(upstreams
                .forward(StoreRequest::LeaveMigration { migration, application })
                .await?);
        }
        let dataset = Switch::dataset(&self.migration)?;
        let stored = Switch::read(&*self.node.state.services.source, &dataset, Version(0)).await?;
        let (switch, _) = stored.ok_or(NoSwitch::Unknown)?;
        let is_known = switch.applications.contains(&self.application)
            || self.applications()?.read().await?.contains_key(&self.application);
        if is_known {
            self.write_status(None).await?;
        }
        Ok(())
    }

    /// Writes the epoch that the application confirms, or `None` if it has left.
    async fn write_status(&self, confirmed: Option<u64>) -> Result<(), NoSwitch> {
        let status = ApplicationStatus { confirmed, time: self.node.state.services.clock.now() };
        Ok(self.applications()?.write(&self.application, Some(status)).await?)
    }

    fn applications(&self) -> Result<ApplicationRegistry<'_>, NoSwitch> {
        let store = self.node.state.services.state_store.as_deref().ok_or_else(only_reads)?;
        Ok(ApplicationRegistry { store, migration: &self.migration })
    }
}

fn only_reads() -> NoSwitch {
    NoSwitch::Unavailable("this node only reads, so it cannot take part in migrations".into())
}

/// Decides whether `application` may join a migration whose stored switch has `stored_epoch`.
///
/// Redis may have restarted from an old dump, with an old switch. The running applications know the
/// real epoch. So they first get time to check in, and then none of them may be ahead of Redis.
fn check_can_join(
    application: &DatasetName,
    stored_epoch: u64,
    statuses: &BTreeMap<DatasetName, ApplicationStatus>,
    store_uptime: Duration,
) -> Result<(), NoSwitch> {
    if store_uptime < MIN_STORE_UPTIME {
        return Err(NoSwitch::Unavailable("Redis has only just started".into()));
    }
    for (name, status) in statuses {
        if status.confirmed.is_some_and(|confirmed| confirmed > stored_epoch) {
            return Err(NoSwitch::Unavailable(format!(
                "{name} has confirmed a later epoch than Redis has: \
                 see `snapsync migrate` and its `status`"
            )));
        }
    }
    if statuses.len() >= MAX_APPLICATIONS && !statuses.contains_key(application) {
        let message = format!("a migration is limited to {MAX_APPLICATIONS} applications");
        return Err(NoSwitch::Invalid(message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use snapsync_common::Timestamp;

    use super::*;

    fn name(number: usize) -> DatasetName {
        format!("api-{number}").parse().unwrap()
    }

    /// Returns the statuses of `count` applications that have all confirmed `epoch`.
    fn statuses(count: usize, epoch: u64) -> BTreeMap<DatasetName, ApplicationStatus> {
        let status = ApplicationStatus { confirmed: Some(epoch), time: Timestamp(0) };
        (0..count).map(|number| (name(number), status)).collect()
    }

    #[test]
    fn an_application_cannot_join_while_the_stored_switch_may_be_out_of_date() {
        let join = |confirmed, uptime| check_can_join(&name(1), 2, &statuses(1, confirmed), uptime);
        assert!(join(2, MIN_STORE_UPTIME).is_ok());
        assert!(matches!(join(2, MIN_STORE_UPTIME / 2), Err(NoSwitch::Unavailable(_))));
        assert!(matches!(join(3, MIN_STORE_UPTIME), Err(NoSwitch::Unavailable(_))));
    }

    #[test]
    fn a_full_migration_accepts_only_the_applications_that_it_knows() {
        let statuses = statuses(MAX_APPLICATIONS, 1);
        let join = |number| check_can_join(&name(number), 1, &statuses, MIN_STORE_UPTIME);
        assert!(join(0).is_ok());
        assert!(matches!(join(MAX_APPLICATIONS), Err(NoSwitch::Invalid(_))));
    }
}
