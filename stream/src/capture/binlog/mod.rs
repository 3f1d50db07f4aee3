//! Reading a binlog as a replica does.
//!
//! The `decoder` makes batches of its events, with the columns in the `catalog`. `cells` and `json`
//! read values, and `statement` tells what a statement does. What cannot be decoded is never
//! skipped: it leads to a resync or, while a setting is to blame, to a stop.

mod catalog;
mod cells;
mod decoder;
mod json;
pub(super) mod statement;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt};
use mysql_async::{BinlogStream, BinlogStreamRequest, Sid, prelude::Queryable};
use snapsync_common::runtime::Backoff;
use tokio::time::{Instant, timeout};

use self::{
    catalog::Catalog,
    decoder::{Decoder, Incident},
};
use super::{Event, Outlet, Upheaval, backoff};
use crate::{
    Error,
    config::TablePattern,
    error::Result,
    origin::{Database, Table},
    position::Position,
};

/// The server sends a heartbeat each second, so this much silence means that it is gone.
const SILENCE: Duration = Duration::from_secs(10);
/// MariaDB reads the last variable, which makes it send its events as they are.
const PRELUDE: &str = "SET @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, \
    @mariadb_slave_capability = 4, SESSION net_write_timeout = 600";
/// The server cannot send what was asked for.
const FATAL_READING_BINLOG: u16 = 1236;

/// Where to begin, and what is known of the tables there.
pub(crate) struct Start {
    pub(crate) position: Position,
    pub(crate) patterns: Vec<TablePattern>,
    pub(crate) tables: Vec<Arc<Table>>,
    /// The tables that are known to have had the same columns at a place, from which they are needed.
    pub(crate) trusted: Vec<(TablePattern, Position)>,
    /// Where the binlog ended after `tables` were read.
    pub(crate) end: Position,
}

pub(crate) struct Reader {
    database: Arc<Database>,
    server_id: u32,
    decoder: Decoder,
    outlet: Outlet,
    /// How often in a row the server has refused to go on from the position.
    refusals: u32,
}

impl Reader {
    pub(crate) fn new(
        database: Arc<Database>,
        server_id: Option<u32>,
        start: Start,
        outlet: Outlet,
    ) -> Self {
        let Start { position, patterns, tables, trusted, end } = start;
        let doubted = |table: &Table| {
            let known = trusted
                .iter()
                .filter(|(pattern, _)| pattern.matches(&table.name))
                .map(|(_, since)| since);
            known
                .fold(&end, |earliest, since| if earliest.covers(since) { since } else { earliest })
                .clone()
        };
        let decoder = Decoder::new(Catalog::new(patterns, tables, doubted), position);
        // A server drops a replica when another comes with the same id.
        let server_id = server_id.unwrap_or_else(|| fastrand::u32(1 << 30..1 << 31));
        Self { database, server_id, decoder, outlet, refusals: 0 }
    }

    /// Reads until a setting must be changed.
    pub(crate) async fn run(mut self) -> Result<()> {
        let mut backoff = backoff();
        loop {
            let Err(error) = self.follow(&mut backoff).await;
            self.decoder.rewind();
            self.outlet.endure(error, &mut backoff).await?;
        }
    }

    async fn follow(&mut self, backoff: &mut Backoff) -> Result<Infallible> {
        self.database.forget();
        if self.refusals >= 3 || !self.database.can_resume(&self.decoder.position).await? {
            self.skip_to_the_end().await?;
        }
        let (mut events, mut has_news) = (self.subscribe().await?, false);
        for count in 0_u64.. {
            let event = match events.next().now_or_never() {
                Some(event) => event,
                None => {
                    if let Some(batch) = has_news.then(|| self.decoder.flush()).flatten() {
                        self.outlet.send(batch).await;
                    }
                    timeout(SILENCE, events.next())
                        .await
                        .map_err(|_| self.lost("the binlog has gone silent"))?
                }
            };
            let event = event.ok_or_else(|| self.lost("the binlog has ended"))?.map_err(|error| {
                self.refusals += u32::from(matches!(&error, mysql_async::Error::Server(error) if error.code == FATAL_READING_BINLOG));
                Error::from(error).about(&self.database)
            })?;
            // The first two events are made up by the server, before it has read any.
            if count == 2 {
                self.refusals = 0;
                self.outlet.connected(backoff);
            }
            self.take_in(&event).await?;
            has_news = count >= 1;
            tokio::task::consume_budget().await;
        }
        Err(self.lost("the binlog has ended"))
    }

    async fn subscribe(&self) -> Result<BinlogStream> {
        let (mut connection, position) = (self.database.connect().await?, &self.decoder.position);
        let request = BinlogStreamRequest::new(self.server_id);
        let request = match &position.gtids {
            Some(gtids) => request
                .with_gtid()
                .with_gtid_set(gtids.parts().filter_map(|part| part.parse::<Sid<'_>>().ok())),
            None => request.with_filename(position.file.as_bytes()).with_pos(position.offset),
        };
        self.database
            .within(async {
                connection.query_drop(PRELUDE).await?;
                Ok(connection.get_binlog_stream(request).await?)
            })
            .await
    }

    async fn take_in(&mut self, event: &mysql_async::binlog::events::Event) -> Result<()> {
        let unreadable = |error| {
            Some(Incident::Lost(format!("the binlog has an event that cannot be read: {error}")))
        };
        if let Some(incident) = self.decoder.decode(event).unwrap_or_else(unreadable) {
            self.deal_with(incident).await?;
        }
        for batch in self.decoder.conclude() {
            self.outlet.send(batch).await;
        }
        Ok(())
    }

    async fn deal_with(&mut self, incident: Incident) -> Result<()> {
        match incident {
            Incident::Statement(tables) => {
                self.database.await_visible(Some(&self.decoder.here()), Instant::now()).await?;
                self.resync(Some(tables), "a statement has changed the table".into()).await?;
            }
            Incident::Mismatch(table, cause) => {
                let has_changed =
                    self.resync(Some(vec![table.clone()]), "the table has changed".into()).await?;
                if !has_changed && !cause.is_empty() {
                    return Err(Error::Setup(format!(
                        "the rows of {table} cannot be read: {cause}"
                    )));
                }
            }
            Incident::Unreadable(tables, setting) => {
                if let Some(finding) = self.database.wrong_settings().await?.pop() {
                    return Err(Error::Setup(finding.message).about(&self.database));
                }
                self.resync(
                    tables,
                    format!("changes were logged with another {setting}, and cannot be read"),
                )
                .await?;
            }
            Incident::Lost(cause) => _ = self.resync(None, cause).await?,
            Incident::OtherFile => {
                self.skip_to_the_end().await?;
                return Err(self.lost("the binlog is that of another server"));
            }
        }
        Ok(())
    }

    /// Has `tables` read afresh. Tells whether their columns have changed.
    async fn resync(&mut self, tables: Option<Vec<String>>, cause: String) -> Result<bool> {
        let has_changed = self.decoder.catalog.reload(&self.database, tables.as_deref()).await?;
        let schema = Some(self.decoder.catalog.tables());
        self.decoder.announce(Event::Upheaval(Upheaval {
            tables,
            cause,
            is_emptied: false,
            schema,
        }));
        Ok(has_changed)
    }

    async fn skip_to_the_end(&mut self) -> Result<()> {
        let (end, gone) = (self.database.end().await?, self.decoder.position.to_string());
        self.resync(None, format!("the binlog no longer goes on from {gone}: it was purged, or the primary has changed")).await?;
        self.decoder.jump(end);
        self.refusals = 0;
        Ok(())
    }

    fn lost(&self, cause: &str) -> Error {
        Error::Unavailable(cause.into()).about(&self.database)
    }
}
