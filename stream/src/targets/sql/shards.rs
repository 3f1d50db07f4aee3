//! Which table a row belongs in. It must agree with the middleware that reads those tables.

use serde::Deserialize;
use snapsync_collector::sql::Server;

use crate::row::Row;

const MOST: u32 = 4096;

/// How a value becomes a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Hash {
    /// It is an integer.
    #[default]
    Modulo,
    /// The absolute value of Java's `String.hashCode`.
    Java,
}

/// Tables numbered from 0. Shard `n` is on server `n % servers`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shards {
    pub(crate) servers: Vec<Server>,
    pub(crate) count: u32,
    /// A name, with `{shard}` for the number.
    table: String,
    column: Option<String>,
    hash: Hash,
    pad: u8,
}

impl Shards {
    pub(crate) fn new(
        servers: Vec<Server>,
        table: &str,
        (column, count, hash): (Option<String>, Option<u32>, Hash),
        pad: u8,
    ) -> Result<Self, String> {
        let is_numbered = table.contains("{shard}");
        let count = match (&column, count) {
            (Some(_), Some(count @ 1..=MOST)) => count,
            (None, None) if !is_numbered => 1,
            _ => return Err(format!("sharding needs `shard_by`, and `shards` from 1 to {MOST}")),
        };
        if servers.is_empty() || servers.len() > count as usize {
            return Err(
                "`sql` must have at least one URL, and no more than there are `shards`".into()
            );
        }
        if !is_numbered && servers.len() < count as usize {
            return Err("`table` must say where the number goes: \"product_{shard}\"".into());
        }
        if !table.contains('.') && servers.iter().any(|server| database_of(server).is_empty()) {
            return Err("the `sql` URL must name its database: mysql://HOST/DATABASE".into());
        }
        Ok(Self { servers, count, table: table.into(), column, hash, pad })
    }

    pub(crate) fn column(&self) -> Option<&String> {
        self.column.as_ref()
    }

    pub(crate) fn identity(&self) -> String {
        let places = self.servers.iter().map(|Server { url, .. }| {
            format!("{}:{}{}", url.host_str().unwrap_or(""), url.port().unwrap_or(3306), url.path())
        });
        format!("{} {}", places.collect::<Vec<_>>().join(","), self.rule())
    }

    /// Which table each row is in. It leaves the hosts out, since a server may move.
    pub(crate) fn layout(&self) -> String {
        let databases: Vec<_> =
            (0..self.servers.len() as u32).map(|shard| self.name(shard).0).collect();
        format!("{} {}", databases.join(","), self.rule())
    }

    fn rule(&self) -> String {
        let hash = if self.hash == Hash::Java { "java" } else { "modulo" };
        let column = self.column.as_deref().unwrap_or("");
        format!("{} {column} {} {hash} {}", self.table, self.count, self.pad)
    }

    /// Each table, as `DATABASE.TABLE`, with its server.
    pub(crate) fn tables(&self) -> impl Iterator<Item = (&Server, String)> {
        (0..self.count).map(|shard| {
            let (database, table) = self.name(shard);
            (&self.servers[self.server(shard)], format!("{database}.{table}"))
        })
    }

    /// The column that must hold integers, if there is one.
    pub(crate) fn integer_column(&self) -> Option<&String> {
        self.column().filter(|_| self.hash == Hash::Modulo)
    }

    /// The index of a shard's server.
    pub(crate) fn server(&self, shard: u32) -> usize {
        shard as usize % self.servers.len()
    }

    /// A shard's database and table.
    pub(crate) fn name(&self, shard: u32) -> (String, String) {
        let table =
            self.table.replace("{shard}", &format!("{shard:0width$}", width = self.pad.into()));
        match table.split_once('.') {
            Some((database, table)) => (database.into(), table.into()),
            None => (database_of(&self.servers[self.server(shard)]), table),
        }
    }

    /// The shard that `row` belongs in.
    pub(crate) fn of(&self, row: &Row) -> Result<u32, String> {
        let Some(column) = &self.column else { return Ok(0) };
        let value =
            row.text(column)?.ok_or_else(|| format!("the shard column {column:?} is NULL"))?;
        let number = match self.hash {
            Hash::Modulo => value.parse::<i128>().map_err(|_| {
                format!("the shard column {column:?} is no integer: for text, set `shard_hash = \"java\"`")
            })?,
            Hash::Java => {
                let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
                value.encode_utf16().fold(0, step).unsigned_abs().into()
            }
        };
        Ok(number.rem_euclid(self.count.into()) as u32)
    }
}

fn database_of(server: &Server) -> String {
    let options = snapsync_collector::sql::mysql::options(server).map(mysql_async::Opts::from);
    options.ok().and_then(|options| options.db_name().map(String::from)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_middleware() {
        let servers =
            ["mysql://a/even", "mysql://b/odd"].map(|url| Server::mysql(url, None).unwrap());
        let place = |hash, value| {
            let shards =
                Shards::new(servers.to_vec(), "t_{shard}", (Some("u".into()), Some(10), hash), 2)
                    .unwrap();
            let (database, table) = shards.name(shards.of(&Row::of([("u", value)])).unwrap());
            format!("{database}.{table}")
        };
        assert_eq!(place(Hash::Modulo, "18446744073709551615"), "odd.t_05");
        assert_eq!(place(Hash::Modulo, "-2"), "even.t_08");
        // These hash to 99162322, and to the lowest integer, which has no positive counterpart in Java.
        assert_eq!(place(Hash::Java, r#""hello""#), "even.t_02");
        assert_eq!(place(Hash::Java, r#""polygenelubricants""#), "even.t_08");
    }
}
