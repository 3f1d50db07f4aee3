//! Puts the rows of a block together from its columns, and writes them as JSON.

use super::{
    blocks::Block,
    schema::{Levels, Node, Shape},
};
use crate::{Limits, publish::collection::record_too_large, sql::row_writer::write_json};

/// Reads the values of a block in the order of its rows.
pub(super) struct RowReader<'a> {
    block: &'a Block,
    /// How far each column has been read.
    positions: Vec<Position>,
    limits: Limits,
}

/// The next index in a column's levels, and in its values. A null has levels, but no value.
#[derive(Clone, Copy, Default)]
struct Position {
    level: usize,
    value: usize,
}

impl<'a> RowReader<'a> {
    pub(super) fn new(block: &'a Block, limits: Limits) -> Self {
        Self { block, positions: vec![Position::default(); block.columns.len()], limits }
    }

    /// Appends the next value of `node` to the record in `out`.
    pub(super) fn write(&mut self, node: &Node, out: &mut Vec<u8>) -> Result<(), String> {
        // A few stored bytes can stand for a very long list.
        if out.len() as u64 > self.limits.record.0 {
            return Err(record_too_large(self.limits));
        }
        if self.next_levels(node).definition < node.definition_level {
            self.pass_absent(node);
            out.extend_from_slice(b"null");
            return Ok(());
        }
        match &node.shape {
            Shape::Value(value_type) => {
                let position = &mut self.positions[node.columns.start];
                let values = &self.block.columns[node.columns.start].values;
                value_type.write(values, position.value, out)?;
                position.level += 1;
                position.value += 1;
            }
            Shape::Struct(fields) => {
                for (index, field) in fields.iter().enumerate() {
                    out.push(if index == 0 { b'{' } else { b',' });
                    write_json(&field.name, out);
                    out.push(b':');
                    self.write(&field.node, out)?;
                }
                out.push(b'}');
            }
            Shape::List { entry, element } => {
                out.push(b'[');
                self.write_entries(node, *entry, out, |reader, out| reader.write(element, out))?;
                out.push(b']');
            }
            Shape::Map { entry, key, value } => {
                out.push(b'{');
                self.write_entries(node, *entry, out, |reader, out| {
                    reader.write_as_name(key, out)?;
                    out.push(b':');
                    reader.write(value, out)
                })?;
                out.push(b'}');
            }
        }
        Ok(())
    }

    /// Appends the entries of a list or a map, with commas between them.
    fn write_entries(
        &mut self,
        node: &Node,
        entry: Levels,
        out: &mut Vec<u8>,
        write_entry: impl Fn(&mut Self, &mut Vec<u8>) -> Result<(), String>,
    ) -> Result<(), String> {
        if self.next_levels(node).definition < entry.definition {
            self.pass_absent(node);
            return Ok(());
        }
        write_entry(self, out)?;
        while self.next_levels(node).repetition == entry.repetition {
            out.push(b',');
            write_entry(self, out)?;
        }
        Ok(())
    }

    /// Appends the key of a map. JSON has only strings as names, so any other key is quoted.
    fn write_as_name(&mut self, key: &Node, out: &mut Vec<u8>) -> Result<(), String> {
        let start = out.len();
        self.write(key, out)?;
        if out[start] != b'"' {
            let json = out.split_off(start);
            write_json(&String::from_utf8_lossy(&json), out);
        }
        Ok(())
    }

    /// Returns the levels of the next value in `node`. They are 0 at the end of the block.
    fn next_levels(&self, node: &Node) -> Levels {
        let column = &self.block.columns[node.columns.start];
        let index = self.positions[node.columns.start].level;
        Levels {
            definition: column.definition_levels.get(index).copied().unwrap_or(0),
            repetition: column.repetition_levels.get(index).copied().unwrap_or(0),
        }
    }

    /// Passes over a node that is null or empty. Each of its columns has one entry for that.
    fn pass_absent(&mut self, node: &Node) {
        for position in &mut self.positions[node.columns.clone()] {
            position.level += 1;
        }
    }
}
