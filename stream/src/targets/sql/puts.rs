//! Putting rows in one table, without touching a row that has another key.
//!
//! REPLACE would evict a row that has one of the same unique values, and a bare upsert would take
//! it over. So only a row that is already there is upserted, and a conflict is never forced.

use foldhash::HashMap;
use mysql_async::Value;

use super::Writer;
use crate::{
    error::Result,
    origin::{Table, quote},
    row::{Key, Row},
    targets::Setback,
};

/// Errors that a row's values cause: NULL, range, length, syntax, JSON and CHECK.
const UNFIT: [u16; 12] = [1048, 1264, 1265, 1292, 1364, 1366, 1367, 1406, 1416, 3140, 3819, 4025];
/// Errors that another delivery may end: a foreign key, and a unique value that another row has.
const BLOCKED: [u16; 3] = [1216, 1452, 1062];

type Rows<'a> = Vec<(&'a Key, Row)>;
/// A row, as the parameters for the columns that it has.
type Bound<'a> = (&'a Key, Vec<Value>);

/// What rows must share to go in one statement.
#[derive(PartialEq, Eq, Hash)]
struct Shape<'a> {
    columns: Vec<&'a str>,
    is_present: bool,
}

impl Writer<'_> {
    /// Gives the rows that it could not put.
    pub(super) async fn put(&mut self, shard: u32, mut rows: Rows<'_>) -> Result<Vec<Setback>> {
        let (mut refused, mut blocked) = (Vec::new(), Vec::new());
        // A row that is in the way may itself come later, so there is a second round.
        for _ in 0..2 {
            (blocked, refused) = {
                let all = self.put_once(shard, &rows).await?.into_iter().chain(refused);
                all.partition(|setback| !setback.is_final)
            };
            rows.retain(|(key, _)| blocked.iter().any(|setback| setback.key == **key));
        }
        let traded = self.trade(shard, rows).await?;
        blocked.retain(|setback| !traded.contains(&setback.key));
        Ok(refused.into_iter().chain(blocked).collect())
    }

    /// Rows that swap unique values block each other, so they are deleted and inserted together.
    async fn trade(&mut self, shard: u32, mut rows: Rows<'_>) -> Result<Vec<Key>> {
        while rows.len() > 1 {
            let held = self.lock(shard, &keys_of(&rows)).await?;
            // A column that only the target has keeps its value.
            let whole = |(key, row): (_, Row)| {
                let held = held.iter().find(|held| &held.key == key)?;
                Some((key, Row::parse(&held.json).ok()?.with(&row)))
            };
            rows = rows.into_iter().filter_map(whole).collect();
            self.say(shard, "SAVEPOINT trade").await?;
            self.delete(shard, &keys_of(&rows)).await?;
            let setbacks = self.put_once(shard, &rows).await?;
            if setbacks.is_empty() {
                return Ok(keys_of(&rows));
            }
            self.say(shard, "ROLLBACK TO SAVEPOINT trade").await?;
            rows.retain(|(key, _)| setbacks.iter().all(|setback| setback.key != **key));
        }
        Ok(Vec::new())
    }

    async fn put_once(&mut self, shard: u32, rows: &Rows<'_>) -> Result<Vec<Setback>> {
        let table = self.tables.table(shard).await?;
        let present = self.present(shard, &keys_of(rows)).await?;
        let (mut shapes, mut setbacks) = (HashMap::<_, Vec<Bound<'_>>>::default(), Vec::new());
        for (key, row) in rows {
            let fields = row.fields().map(|(name, json)| Ok((table.column(name)?, json)));
            let mut fields: Vec<_> = fields
                .collect::<Result<_>>()
                .map_err(|error| error.about("add the column to the target"))?;
            fields.retain(|(column, _)| !column.is_generated);
            let columns = fields.iter().map(|(column, _)| &*column.name).collect();
            let shape = Shape { columns, is_present: present.contains(*key) };
            match fields.iter().map(|(column, json)| column.value(json)).collect() {
                Ok(values) => shapes.entry(shape).or_default().push((key, values)),
                Err(cause) => setbacks.push(Setback::refusal(key, cause)),
            }
        }
        for (shape, rows) in shapes {
            // Powers of two keep the statements few, and a statement takes 65,535 parameters.
            let (most, mut rest) = ((65_535 / shape.columns.len().max(1)).min(256), &rows[..]);
            while !rest.is_empty() {
                let part = rest.split_off(..1 << rest.len().min(most).ilog2()).unwrap_or_default();
                setbacks.extend(self.insert(shard, &table, &shape, part).await?);
            }
        }
        Ok(setbacks)
    }

    /// A statement that is refused is halved, until the rows at fault are found.
    async fn insert(
        &mut self,
        shard: u32,
        table: &Table,
        shape: &Shape<'_>,
        rows: &[Bound<'_>],
    ) -> Result<Vec<Setback>> {
        let (mut parts, mut setbacks) = (vec![rows], Vec::new());
        while let Some(part) = parts.pop() {
            let params = part.iter().flat_map(|(_, values)| values.clone()).collect();
            let statement = shape.statement(table, part.len());
            let Err(refusal) = self.run(shard, &statement, params).await? else { continue };
            let is_unfit = UNFIT.contains(&refusal.code);
            match part {
                _ if !is_unfit && !BLOCKED.contains(&refusal.code) => {
                    return Err(self.failed(shard, refusal));
                }
                [(key, _)] if is_unfit => setbacks.push(Setback::refusal(key, refusal.message)),
                [(key, _)] => setbacks.push(Setback::delay(key, refusal.message)),
                _ => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
            }
        }
        Ok(setbacks)
    }
}

impl Shape<'_> {
    fn statement(&self, table: &Table, rows: usize) -> String {
        let names: Vec<_> = self.columns.iter().map(|name| quote(name)).collect();
        let tuple = format!("({})", vec!["?"; names.len()].join(","));
        let (list, tuples) = (names.join(","), vec![tuple; rows].join(","));
        let insert = format!("INSERT INTO {} ({list}) VALUES {tuples}", table.quoted);
        if !self.is_present {
            return insert;
        }
        // This sets the key too, so it fails if it meets another row first.
        let updates: Vec<_> = names.iter().map(|name| format!("{name} = VALUES({name})")).collect();
        format!("{insert} ON DUPLICATE KEY UPDATE {}", updates.join(","))
    }
}

fn keys_of(rows: &Rows<'_>) -> Vec<Key> {
    rows.iter().map(|(key, _)| Key::clone(key)).collect()
}
