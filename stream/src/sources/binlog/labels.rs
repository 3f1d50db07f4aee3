//! Turns the number that an ENUM or SET column stores into its text.
//!
//! A table's description may show a label inexactly. Such a label is unknown until the reader has
//! asked the server for it.

use std::io;

use foldhash::HashMap;
use snapsync_collector::sql::row_writer::{write_binary, write_text};

use crate::model::{Column, ColumnType};

/// The character sets that have characters which a table's description shows as `?`.
const WIDE_CHARSETS: [&str; 5] = ["utf8mb4", "utf16", "utf16le", "utf32", "gb18030"];

/// A member of an ENUM or SET column of a table. Both fields are indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct MemberId {
    pub(super) column: usize,
    pub(super) member: usize,
}

/// The labels of one table that have been read from the server.
pub(super) type FoundLabels = HashMap<MemberId, Vec<u8>>;

/// The labels of one ENUM or SET column.
#[derive(Debug)]
pub(super) struct Labels {
    /// The label of each member, or `None` if it is unknown.
    members: Vec<Option<Vec<u8>>>,
    is_set: bool,
    /// True if the labels are bytes, and not text.
    is_binary: bool,
}

impl Labels {
    /// Returns the labels of the table's column at `index`, or `None` if it is no ENUM or SET.
    pub(super) fn new(column: &Column, index: usize, found: &FoundLabels) -> Option<Self> {
        let (ColumnType::Enum(described) | ColumnType::Set(described)) = &column.column_type else {
            return None;
        };
        let charset = column.charset.as_deref().unwrap_or("binary");
        let is_binary = charset == "binary";
        let label = |(member, text): (usize, &String)| {
            let is_doubtful = is_binary || (WIDE_CHARSETS.contains(&charset) && text.contains('?'));
            if is_doubtful {
                found.get(&MemberId { column: index, member }).cloned()
            } else {
                Some(text.clone().into_bytes())
            }
        };
        let members = described.iter().enumerate().map(label).collect();
        let is_set = matches!(column.column_type, ColumnType::Set(_));
        Some(Self { members, is_set, is_binary })
    }

    /// Appends the value that is stored as `number` to `out`, as JSON.
    ///
    /// An unknown label is left out, and the index of its member is returned.
    pub(super) fn write(&self, number: u64, out: &mut Vec<u8>) -> io::Result<Option<usize>> {
        let mut labels = Vec::new();
        let mut unknown_member = None;
        for member in self.members_of(number) {
            match self.members.get(member) {
                Some(Some(label)) => labels.push(label.as_slice()),
                Some(None) => unknown_member = Some(member),
                None => return Err(io::Error::other("no member has that number")),
            }
        }
        let value = labels.join(&b',');
        if self.is_binary {
            write_binary(&value, out);
        } else {
            write_text(&value, out).map_err(io::Error::other)?;
        }
        Ok(unknown_member)
    }

    /// Returns the indexes of the members that `number` stands for.
    ///
    /// An ENUM stores the position of its member, starting at 1, and 0 for the empty string. A SET
    /// stores one bit for each member.
    fn members_of(&self, number: u64) -> impl Iterator<Item = usize> {
        let is_set = self.is_set;
        let end =
            if is_set { (u64::BITS - number.leading_zeros()) as usize } else { number as usize };
        let start = if is_set { 0 } else { end.saturating_sub(1) };
        (start..end).filter(move |member| !is_set || number >> member & 1 == 1)
    }
}
