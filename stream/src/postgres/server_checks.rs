//! Finds the settings and grants that logical replication lacks. Each finding says how to fix it.

use serde::Deserialize;

use super::{catalog::Table, database::Database, publication::Publication};
use crate::{error::Result, model::Finding};

const MIN_SERVER_VERSION: u32 = 130_000;

/// Amazon RDS grants replication through a role, and not through the attribute.
const SETTINGS_SQL: &str = "
    SELECT current_setting('server_version_num')::int AS version,
        pg_is_in_recovery() AS is_standby,
        current_setting('wal_level') AS wal_level,
        current_setting('max_wal_senders')::int AS max_senders,
        current_setting('max_replication_slots')::int AS max_slots,
        (SELECT count(*) FROM pg_replication_slots) AS used_slots,
        current_setting('max_slot_wal_keep_size', true) = '-1' AS has_no_size_limit,
        current_setting('synchronous_standby_names') LIKE '%*%' AS has_any_standby_synchronous,
        current_setting('server_encoding') AS encoding,
        quote_ident(current_user) AS quoted_user,
        EXISTS (
            SELECT FROM pg_roles
            WHERE rolname = current_user AND (rolreplication OR rolsuper)
                OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')
        ) AS may_replicate";

#[derive(Deserialize)]
struct Settings {
    version: u32,
    is_standby: bool,
    wal_level: String,
    max_senders: u32,
    max_slots: u32,
    used_slots: u32,
    has_no_size_limit: Option<bool>,
    has_any_standby_synchronous: bool,
    encoding: String,
    quoted_user: String,
    may_replicate: bool,
}

/// Finds the problems of the server, of the user and of `slot`.
pub(super) async fn check_server(database: &Database, slot: &str) -> Result<Vec<Finding>> {
    let settings: Settings = database.query_one(SETTINGS_SQL, &[]).await?;
    if settings.version < MIN_SERVER_VERSION {
        return Ok(vec![Finding::fatal("a stream needs PostgreSQL 13 or later".into())]);
    }
    if settings.is_standby {
        let message = "the server is a standby: name the primary in `postgres`";
        return Ok(vec![Finding::fatal(message.into())]);
    }
    let slot_state = database.slot_state(slot).await?;

    let mut causes = Vec::new();
    let set = |setting: String| format!("run ALTER SYSTEM SET {setting}; and restart the server");
    if settings.wal_level != "logical" {
        let fix = set("wal_level = logical".into());
        causes.push(format!("wal_level is {}: {fix}", settings.wal_level));
    }
    if settings.max_senders == 0 {
        causes.push(format!("max_wal_senders is 0: {}", set("max_wal_senders = 10".into())));
    }
    if slot_state.is_none() && settings.used_slots >= settings.max_slots {
        let fix = set(format!("max_replication_slots = {}", settings.max_slots + 1));
        causes.push(format!("no replication slot is free: {fix}"));
    }
    if slot_state.is_some_and(|state| !state.is_compatible) {
        causes.push(format!(
            "the slot {slot} belongs to another database or plugin: set `slot` to another name"
        ));
    }
    if !settings.may_replicate {
        let user = &settings.quoted_user;
        causes.push(format!("the user may not replicate: run ALTER ROLE {user} REPLICATION;"));
    }
    if settings.has_any_standby_synchronous {
        causes.push(
            "synchronous_standby_names has a *, so the application's commits would wait for this \
             stream: run ALTER SYSTEM SET synchronous_standby_names = 'YOUR STANDBYS'; and \
             SELECT pg_reload_conf();"
                .into(),
        );
    }
    let mut findings: Vec<_> = causes.into_iter().map(Finding::fatal).collect();
    if settings.encoding == "SQL_ASCII" {
        findings.push(Finding::warning(
            "the database's encoding is SQL_ASCII, so a value that is not UTF-8 makes its route \
             fail until you correct it"
                .into(),
        ));
    }
    if settings.has_no_size_limit == Some(true) {
        findings.push(Finding::warning(
            "the slot of a stopped stream keeps the log until the disk is full: \
             run ALTER SYSTEM SET max_slot_wal_keep_size = '20GB'; and SELECT pg_reload_conf();"
                .into(),
        ));
    }
    Ok(findings)
}

/// Finds what keeps `publication` from being created with the `wanted` tables, or from being used.
pub(super) fn check_publication(publication: &Publication, wanted: &[&Table]) -> Option<Finding> {
    let may_create = publication.may_change && wanted.iter().all(|table| table.details.is_owner);
    if !publication.exists && !may_create {
        return Some(Finding::fatal(format!(
            "the user may not create the publication, which needs CREATE on the database and \
             ownership of the tables: as an administrator, run {};",
            publication.create_statement(wanted)
        )));
    }
    (!publication.has_all_actions).then(|| {
        Finding::fatal(format!(
            "the publication leaves out some kinds of change: \
             run ALTER PUBLICATION {} SET (publish = 'insert, update, delete, truncate');",
            publication.quoted_name()
        ))
    })
}
