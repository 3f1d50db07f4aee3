//! Parses the messages of logical replication, in version 1 of the protocol.

use std::str;

use snapsync_common::Timestamp;

/// The server counts time in microseconds since the start of the year 2000.
const SERVER_EPOCH_MILLIS: u64 = 946_684_800_000;

pub(super) enum Message<'a> {
    /// The server has sent every commit before `lsn`.
    Keepalive {
        lsn: u64,
    },
    /// A transaction begins. The server sends only those that have committed.
    Begin {
        commit_lsn: u64,
        time: Timestamp,
        transaction_id: u32,
    },
    Commit {
        end_lsn: u64,
    },
    /// Describes a relation before its first change, and again after it was altered.
    Relation {
        oid: u32,
        columns: Vec<RelationColumn>,
    },
    /// An insert has no `old` tuple, and a delete no `new` one.
    Change {
        oid: u32,
        is_insert: bool,
        old: Option<Tuple<'a>>,
        new: Option<Tuple<'a>>,
    },
    Truncate {
        oids: Vec<u32>,
    },
    Other,
}

pub(super) struct RelationColumn {
    pub(super) name: String,
    pub(super) type_oid: u32,
    /// True if the column is in the replica identity. An old tuple has nulls for all others.
    pub(super) has_old_value: bool,
}

pub(super) type Tuple<'a> = Vec<Value<'a>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Value<'a> {
    Null,
    /// A large value that the update did not change, and that the server does not send.
    Unchanged,
    Text(&'a str),
}

/// Parses one piece of the replication's data. Returns `None` if it is malformed.
pub(super) fn parse(data: &[u8]) -> Option<Message<'_>> {
    let mut input = Input(data);
    match input.byte()? {
        b'k' => Some(Message::Keepalive { lsn: input.u64()? }),
        b'w' => {
            // Two positions and a time come first.
            input.take(24)?;
            input.plugin_message()
        }
        _ => Some(Message::Other),
    }
}

/// The bytes that are not parsed yet.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn plugin_message(&mut self) -> Option<Message<'a>> {
        Some(match self.byte()? {
            b'B' => Message::Begin {
                commit_lsn: self.u64()?,
                time: Timestamp(SERVER_EPOCH_MILLIS + self.u64()? / 1000),
                transaction_id: self.u32()?,
            },
            b'C' => {
                // The flags and the start of the commit come first.
                self.take(9)?;
                Message::Commit { end_lsn: self.u64()? }
            }
            b'R' => self.relation()?,
            kind @ (b'I' | b'U' | b'D') => self.change(kind == b'I')?,
            b'T' => {
                let count = self.u32()?;
                let _options = self.byte()?;
                Message::Truncate { oids: (0..count).map(|_| self.u32()).collect::<Option<_>>()? }
            }
            _ => Message::Other,
        })
    }

    fn relation(&mut self) -> Option<Message<'a>> {
        let oid = self.u32()?;
        let _schema = self.name()?;
        let _table = self.name()?;
        let _identity_kind = self.byte()?;
        let mut columns = Vec::new();
        for _ in 0..self.u16()? {
            let has_old_value = self.byte()? & 1 == 1;
            let name = self.name()?.into();
            let type_oid = self.u32()?;
            let _type_modifier = self.u32()?;
            columns.push(RelationColumn { name, type_oid, has_old_value });
        }
        Some(Message::Relation { oid, columns })
    }

    fn change(&mut self, is_insert: bool) -> Option<Message<'a>> {
        let oid = self.u32()?;
        let mut old = None;
        let mut new = None;
        while let Some(kind) = self.byte() {
            let tuple = if kind == b'N' { &mut new } else { &mut old };
            *tuple = Some(self.tuple()?);
        }
        Some(Message::Change { oid, is_insert, old, new })
    }

    fn tuple(&mut self) -> Option<Tuple<'a>> {
        let count = self.u16()?;
        let mut values = Vec::with_capacity(count.into());
        for _ in 0..count {
            values.push(match self.byte()? {
                b'n' => Value::Null,
                b'u' => Value::Unchanged,
                _ => {
                    let length = self.u32()? as usize;
                    Value::Text(str::from_utf8(self.take(length)?).ok()?)
                }
            });
        }
        Some(values)
    }

    /// Reads a text that ends with a zero byte.
    fn name(&mut self) -> Option<&'a str> {
        let name = self.take(self.0.iter().position(|&byte| byte == 0)?)?;
        self.byte()?;
        str::from_utf8(name).ok()
    }

    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn u16(&mut self) -> Option<u16> {
        self.take(2)?.try_into().ok().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take(4)?.try_into().ok().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take(8)?.try_into().ok().map(u64::from_be_bytes)
    }
}
