//! Turns the binlog's events into batches. It does no I/O: what needs the server, it hands back.

mod transaction;

use std::{
    collections::HashMap,
    io,
    mem::{replace, take},
    sync::Arc,
};

use mysql_common::{
    binlog::{
        consts::{EventFlags, EventType::*},
        events::{
            EventData, GtidEvent, RowsEventData, {self},
        },
    },
    io::ParseBuf,
    packets::Sid,
};
use snapsync_common::Timestamp;

use super::catalog::{Catalog, Mapped};
use crate::{
    capture::{BATCH_BYTES, BATCH_EVENTS, Batch, Change, Event},
    position::Position,
};

/// MariaDB's own events, which the driver does not know.
const MARIADB_GTID: u8 = 162;
const MARIADB_NOTES: [u8; 4] = [160, 161, 163, 164];
const MARIADB_COMPRESSED: std::ops::RangeInclusive<u8> = 165..=171;
/// Flags of its GTID event: no commit follows; an XA PREPARE follows.
const STANDALONE: u8 = 1;
const PREPARED_XA: u8 = 64;
/// MySQL's second kind of heartbeat.
const HEARTBEAT_V2: u8 = 41;

/// Something that the changes alone cannot convey. No tables stands for all.
#[derive(Debug)]
pub(super) enum Incident {
    Statement(Vec<String>),
    /// Rows that cannot be read, unless the columns have changed without a trace.
    Mismatch(String, String),
    /// Changes that cannot be read, because of this setting.
    Unreadable(Option<Vec<String>>, &'static str),
    Lost(String),
    /// The file is another than the one that the position lies in.
    OtherFile,
}

#[derive(PartialEq)]
enum Stage {
    Between,
    /// A GTID has come, which a transaction or a single statement follows.
    Announced,
    Open,
}

pub(super) struct Decoder {
    pub(super) catalog: Catalog,
    /// The end of the last whole transaction.
    pub(super) position: Position,
    /// The end of the last event.
    offset: u64,
    gtid: Option<(String, u64)>,
    stage: Stage,
    /// Whether this connection has told how its events are laid out.
    is_described: bool,
    /// The whole transactions that have not been sent.
    whole: Batch,
    whole_bytes: usize,
    /// The transaction under way, and its size so far.
    open: (Vec<Event>, usize),
    has_sent_part: bool,
    /// Whether the transaction under way ends in an XA PREPARE, and its id once that is known.
    xa: Option<String>,
    prepared: HashMap<String, (Vec<Event>, usize)>,
}

impl Decoder {
    pub(super) fn new(catalog: Catalog, position: Position) -> Self {
        Self {
            catalog,
            offset: position.offset,
            position,
            gtid: None,
            stage: Stage::Between,
            is_described: false,
            whole: Batch::default(),
            whole_bytes: 0,
            open: (Vec::new(), 0),
            has_sent_part: false,
            xa: None,
            prepared: HashMap::new(),
        }
    }

    /// Drops the transaction under way, since a new connection starts at `position`.
    pub(super) fn rewind(&mut self) {
        if take(&mut self.has_sent_part) {
            self.whole.events.push(Event::Rewound);
        }
        self.open = (Vec::new(), 0);
        self.gtid = None;
        self.xa = None;
        self.stage = Stage::Between;
        self.is_described = false;
        self.offset = self.position.offset;
        self.catalog.forget_numbers();
    }

    /// Goes on from another place.
    pub(super) fn jump(&mut self, position: Position) {
        self.position = position;
        self.rewind();
    }

    /// Adds an event of the reader's own, which is sent even if the transaction under way is dropped.
    pub(super) fn announce(&mut self, event: Event) {
        self.whole.events.push(event);
    }

    /// Takes an event in. If that returns no error, [`conclude`](Self::conclude) must follow.
    pub(super) fn decode(&mut self, event: &events::Event) -> io::Result<Option<Incident>> {
        let header = event.header();
        let kind = header.event_type_raw();
        if kind == HEARTBEAT_EVENT as u8 || kind == HEARTBEAT_V2 {
            return Ok(None);
        }
        self.advance(header.log_pos());
        if MARIADB_NOTES.contains(&kind) {
            return Ok(None);
        }
        if kind == MARIADB_GTID {
            let flags = event.data().get(12).copied().unwrap_or(0);
            self.xa = (flags & PREPARED_XA != 0).then(String::new);
            self.stage = if flags & STANDALONE == 0 { Stage::Open } else { Stage::Announced };
            return Ok(None);
        }
        if MARIADB_COMPRESSED.contains(&kind) {
            let number = ParseBuf(event.data())
                .checked_eat_u48_le()
                .filter(|_| kind != *MARIADB_COMPRESSED.start());
            return Ok(self.unreadable(number, "log_bin_compress"));
        }
        if kind == GTID_EVENT as u8
            || kind == GTID_TAGGED_LOG_EVENT as u8
            || kind == ANONYMOUS_GTID_EVENT as u8
        {
            // The driver drops a compressed transaction that it cannot unpack, commit and all.
            let lost = (replace(&mut self.stage, Stage::Announced) == Stage::Open)
                .then(|| Incident::Lost("a transaction has no commit".into()));
            self.gtid = match event.read_data()? {
                Some(EventData::GtidEvent(gtid)) => Some((source_of(&gtid), gtid.gno())),
                _ => {
                    self.position.gtids = None;
                    None
                }
            };
            return Ok(lost);
        }
        match event.read_data()? {
            Some(EventData::RowsEvent(rows)) => {
                self.whole
                    .time
                    .get_or_insert(Timestamp(u64::from(header.timestamp()) * 1000 + 999));
                return Ok(self.rows(&rows));
            }
            Some(EventData::TableMapEvent(map)) => self.catalog.map(&map, event.data()),
            Some(EventData::QueryEvent(query)) => {
                return Ok(self.statement(&query.query(), &query.schema()));
            }
            Some(EventData::ExecuteLoadQueryEvent(load)) => {
                return Ok(self.statement(&load.query(), &load.schema()));
            }
            Some(EventData::XidEvent(_)) => self.stage = Stage::Between,
            Some(EventData::XaPrepareLogEvent(data)) => self.prepare(data.first() == Some(&1)),
            Some(EventData::TransactionPayloadEvent(_)) => self.stage = Stage::Open,
            // MariaDB's first event has a checksum that nothing has announced, and only repeats the position.
            Some(EventData::RotateEvent(_))
                if !self.is_described && self.position.gtids.is_none() => {}
            Some(EventData::RotateEvent(rotate)) => {
                if rotate.name() != self.position.file {
                    (self.position.file, self.position.birth) = (rotate.name().into(), None);
                }
                self.offset = rotate.position();
                self.catalog.forget_numbers();
            }
            Some(EventData::FormatDescriptionEvent(_)) => {
                self.is_described = true;
                let birth = (header.server_id(), header.timestamp());
                let is_other =
                    self.position.birth.replace(birth).is_some_and(|known| known != birth);
                return Ok(
                    (is_other && self.position.gtids.is_none()).then_some(Incident::OtherFile)
                );
            }
            Some(EventData::IncidentEvent(_)) => {
                return Ok(Some(Incident::Lost("the server says that it lost changes".into())));
            }
            None if !header.flags().contains(EventFlags::LOG_EVENT_IGNORABLE_F) => {
                return Ok(Some(Incident::Lost(format!(
                    "the binlog has an event of the unknown type {kind}"
                ))));
            }
            _ => {}
        }
        Ok(None)
    }

    /// An event's end has 32 bits, which one huge transaction can outgrow. Made-up events have none.
    fn advance(&mut self, end: u32) {
        let step = end.wrapping_sub(self.offset as u32);
        if end != 0 && step <= i32::MAX as u32 {
            self.offset += u64::from(step);
        }
    }

    fn rows(&mut self, rows: &RowsEventData<'_>) -> Option<Incident> {
        let (table, layout) = match self.catalog.mapped(rows.table_id()) {
            Some(Mapped::Ignored) => return None,
            Some(Mapped::Unknown(name)) => {
                return Some(Incident::Mismatch(name.clone(), String::new()));
            }
            Some(Mapped::Known(_, _, doubted)) if self.is_within(doubted) => return None,
            Some(Mapped::Known(table, layout, _)) => (table, layout),
            None => {
                return Some(Incident::Lost(
                    "the binlog has rows of a table that it never named".into(),
                ));
            }
        };
        let images = [rows.columns_before_image(), rows.columns_after_image()];
        if let RowsEventData::PartialUpdateRowsEvent(_) = rows {
            return self.unreadable(Some(rows.table_id()), "binlog_row_value_options");
        }
        if images.iter().flatten().any(|columns| !columns.all()) {
            return self.unreadable(Some(rows.table_id()), "binlog_row_image");
        }
        let mut data = ParseBuf(rows.rows_data());
        self.open.1 += data.len();
        while !data.is_empty() {
            let mut read = |index: usize| {
                images[index]
                    .map(|_| layout.as_ref().map_err(String::clone)?.read(&mut data))
                    .transpose()
            };
            match read(0).and_then(|before| Ok((before, read(1)?))) {
                Ok((before, after)) => self.open.0.push(Event::Row(Change {
                    table: table.name.clone(),
                    before,
                    after,
                })),
                Err(cause) => return Some(Incident::Mismatch(table.name.to_string(), cause)),
            }
        }
        None
    }

    fn unreadable(&self, number: Option<u64>, setting: &'static str) -> Option<Incident> {
        match number.and_then(|number| self.catalog.mapped(number)) {
            Some(Mapped::Ignored) => None,
            Some(Mapped::Known(_, _, doubted)) if self.is_within(doubted) => None,
            Some(Mapped::Known(table, ..)) => {
                Some(Incident::Unreadable(Some(vec![table.name.to_string()]), setting))
            }
            _ => Some(Incident::Unreadable(None, setting)),
        }
    }

    fn is_within(&self, doubted: &Position) -> bool {
        doubted.covers(&self.position) && doubted.covers(&self.here())
    }

    /// The end of the last event, with the transaction that it belongs to.
    pub(super) fn here(&self) -> Position {
        let mut here = Position { offset: self.offset, ..self.position.clone() };
        if let Some(((source, number), gtids)) = self.gtid.clone().zip(here.gtids.as_mut()) {
            gtids.add(source, (number, number));
        }
        here
    }

    /// Moves past the last event, and gives the batches that have grown too large to wait.
    pub(super) fn conclude(&mut self) -> Vec<Batch> {
        if self.stage == Stage::Between {
            let (events, bytes) = take(&mut self.open);
            self.whole.events.extend(events);
            self.whole_bytes += bytes;
            self.position.offset = self.offset;
            if let Some(((source, number), gtids)) =
                self.gtid.take().zip(self.position.gtids.as_mut())
            {
                gtids.add(source, (number, number));
            }
            let is_due =
                take(&mut self.has_sent_part) || is_large(&self.whole.events, self.whole_bytes);
            return Vec::from_iter(is_due.then(|| self.flush()).flatten());
        }
        if self.xa.is_some() || !is_large(&self.open.0, self.open.1) {
            return Vec::new();
        }
        let (time, earlier) = (self.whole.time, self.flush());
        self.has_sent_part = true;
        let (events, position) = (take(&mut self.open).0, Some(self.here().into()));
        earlier
            .into_iter()
            .chain([Batch { events, position, is_partial: true, time, receipt: 0 }])
            .collect()
    }

    /// The whole transactions so far, unless a part of the next has been sent.
    pub(super) fn flush(&mut self) -> Option<Batch> {
        self.whole_bytes = 0;
        let position = Some(Arc::new(self.position.clone()));
        (!self.has_sent_part).then(|| Batch { position, ..take(&mut self.whole) })
    }
}

fn is_large(events: &[Event], bytes: usize) -> bool {
    events.len() >= BATCH_EVENTS || bytes >= BATCH_BYTES
}

/// `UUID`, or `UUID:TAG`.
fn source_of(gtid: &GtidEvent) -> String {
    let tag = gtid.tag().map(|tag| format!(":{tag}")).unwrap_or_default();
    format!("{}{tag}", Sid::new(gtid.sid()))
}
