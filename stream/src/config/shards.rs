//! Decides which table of an SQL target a row belongs in.
//!
//! The result must agree with the sharding middleware that reads those tables.

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use snapsync_collector::sql::Server;

use super::connection::server_address;
use crate::model::Row;

const MAX_SHARDS: u32 = 4096;

/// Says how the value of the shard column becomes a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ShardHash {
    /// The value is an integer, and is used as it is.
    #[default]
    Modulo,
    /// The number is the absolute value of Java's `String.hashCode`.
    Java,
}

/// The tables of an SQL target, numbered from 0. Shard `n` is on server `n % servers.len()`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shards {
    pub(crate) servers: Vec<Server>,
    pub(crate) count: u32,
    /// `TABLE` or `DATABASE.TABLE`, in which `{shard}` stands for the shard's number.
    table_template: String,
    /// The column that decides a row's shard, or `None` if the target is not sharded.
    column: Option<String>,
    hash: ShardHash,
    /// The shard's number is padded with zeros to this many digits.
    min_digits: u8,
}

impl Shards {
    /// Validates the settings. The tuple has the config keys `shard_by`, `shards` and `shard_hash`.
    pub(crate) fn new(
        servers: Vec<Server>,
        table_template: &str,
        (column, count, hash): (Option<String>, Option<u32>, ShardHash),
        min_digits: u8,
    ) -> Result<Self, String> {
        let is_numbered = table_template.contains("{shard}");
        let count = match (&column, count) {
            (Some(_), Some(count @ 1..=MAX_SHARDS)) => count,
            (None, None) if !is_numbered => 1,
            _ => {
                return Err(format!(
                    "sharding needs `shard_by`, and `shards` from 1 to {MAX_SHARDS}"
                ));
            }
        };
        if servers.is_empty() || servers.len() > count as usize {
            return Err(
                "`sql` must have at least one URL, and no more than there are `shards`".into()
            );
        }
        if !is_numbered && servers.len() < count as usize {
            return Err("`table` must say where the number goes: \"product_{shard}\"".into());
        }
        let names_database = table_template.contains('.');
        if !names_database && servers.iter().any(|server| database_of(server).is_empty()) {
            return Err("the `sql` URL must name its database: mysql://HOST/DATABASE".into());
        }
        Ok(Self { servers, count, table_template: table_template.into(), column, hash, min_digits })
    }

    /// Returns the column that decides a row's shard, if the target is sharded.
    pub(crate) fn column(&self) -> Option<&String> {
        self.column.as_ref()
    }

    /// Describes the servers and the sharding rule.
    ///
    /// The text is part of a route's identity, so it must not change.
    pub(crate) fn identity(&self) -> String {
        let describe = |server: &Server| format!("{}{}", server_address(server), server.url.path());
        let servers: Vec<_> = self.servers.iter().map(describe).collect();
        format!("{} {}", servers.join(","), self.describe_rule())
    }

    /// Describes which table each row is in. Hosts are left out, because a server may move.
    ///
    /// Migrations store the text, so it must not change.
    pub(crate) fn layout(&self) -> String {
        let mut databases = Vec::new();
        for shard in 0..self.servers.len() as u32 {
            let (database, _) = self.table_name(shard);
            databases.push(database);
        }
        format!("{} {}", databases.join(","), self.describe_rule())
    }

    fn describe_rule(&self) -> String {
        let hash = match self.hash {
            ShardHash::Modulo => "modulo",
            ShardHash::Java => "java",
        };
        let column = self.column.as_deref().unwrap_or("");
        format!("{} {column} {} {hash} {}", self.table_template, self.count, self.min_digits)
    }

    /// Returns the server of each shard, and its table as `DATABASE.TABLE`.
    pub(crate) fn tables(&self) -> impl Iterator<Item = (&Server, String)> {
        (0..self.count).map(|shard| {
            let (database, table) = self.table_name(shard);
            (self.server(shard), format!("{database}.{table}"))
        })
    }

    /// Returns the shard column, if its values must be integers.
    pub(crate) fn integer_column(&self) -> Option<&String> {
        match self.hash {
            ShardHash::Modulo => self.column(),
            ShardHash::Java => None,
        }
    }

    /// Returns the index in `servers` of the server that has `shard`.
    pub(crate) fn server_index(&self, shard: u32) -> usize {
        shard as usize % self.servers.len()
    }

    fn server(&self, shard: u32) -> &Server {
        &self.servers[self.server_index(shard)]
    }

    /// Returns the names of a shard's database and table.
    pub(crate) fn table_name(&self, shard: u32) -> (String, String) {
        let number = format!("{shard:0width$}", width = self.min_digits.into());
        let name = self.table_template.replace("{shard}", &number);
        match name.split_once('.') {
            Some((database, table)) => (database.into(), table.into()),
            None => (database_of(self.server(shard)), name),
        }
    }

    /// Returns the shard that `row` belongs in.
    pub(crate) fn shard_of(&self, row: &Row) -> Result<u32, String> {
        let Some(column) = &self.column else { return Ok(0) };
        let Some(value) = row.text(column)? else {
            return Err(format!("the shard column {column:?} is NULL"));
        };
        let number: i128 = match self.hash {
            ShardHash::Modulo => value.parse().map_err(|_| {
                format!(
                    "the shard column {column:?} is no integer: \
                     for text, set `shard_hash = \"java\"`"
                )
            })?,
            ShardHash::Java => java_hash_code(&value).unsigned_abs().into(),
        };
        Ok(number.rem_euclid(self.count.into()) as u32)
    }
}

/// Computes Java's `String.hashCode`.
fn java_hash_code(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}

/// Returns the database that the server's URL names, or an empty string if it names none.
fn database_of(server: &Server) -> String {
    let first_segment = server.url.path_segments().and_then(|mut segments| segments.next());
    percent_decode_str(first_segment.unwrap_or_default()).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the table for a row whose shard column has the JSON `value`.
    fn table_for(hash: ShardHash, value: &str) -> String {
        let servers =
            ["mysql://a/even", "mysql://b/odd"].map(|url| Server::mysql(url, None).unwrap());
        let rule = (Some("u".into()), Some(10), hash);
        let shards = Shards::new(servers.to_vec(), "t_{shard}", rule, 2).unwrap();
        let shard = shards.shard_of(&Row::from_fields([("u", value)])).unwrap();
        let (database, table) = shards.table_name(shard);
        format!("{database}.{table}")
    }

    #[test]
    fn rows_go_to_the_tables_that_sharding_middleware_expects() {
        assert_eq!(table_for(ShardHash::Modulo, "18446744073709551615"), "odd.t_05");
        assert_eq!(table_for(ShardHash::Modulo, "-2"), "even.t_08");
        // The hash of this string is 99162322.
        assert_eq!(table_for(ShardHash::Java, r#""hello""#), "even.t_02");
        // The hash of this string is `i32::MIN`, whose absolute value does not fit a Java `int`.
        assert_eq!(table_for(ShardHash::Java, r#""polygenelubricants""#), "even.t_08");
    }
}
