//! Works out how the columns of a Parquet file form lists, maps and structs.
//!
//! Only plain values are stored, each kind in a column of its own. Two numbers beside each value
//! give its place. The *definition level* says how many of the optional and repeated fields above
//! it are present. The *repetition level* says which of the lists above it gets a new entry.

use std::ops::Range;

use parquet::{
    basic::{ConvertedType, Repetition},
    file::metadata::FileMetaData,
    schema::types::Type,
};

use super::value::ValueType;
use crate::{Limits, quoting::Quoted};

/// A field of a row or of a struct.
pub(super) struct Field {
    pub(super) name: String,
    pub(super) node: Node,
}

/// A part of a row that becomes one JSON value.
pub(super) struct Node {
    /// The columns that have its values.
    pub(super) columns: Range<usize>,
    /// It is null where the definition level is below this.
    pub(super) definition_level: i16,
    pub(super) shape: Shape,
}

pub(super) enum Shape {
    Value(ValueType),
    Struct(Vec<Field>),
    List { entry: Levels, element: Box<Node> },
    Map { entry: Levels, key: Box<Node>, value: Box<Node> },
}

/// The levels at which a field is present.
#[derive(Clone, Copy, Default)]
pub(super) struct Levels {
    pub(super) definition: i16,
    pub(super) repetition: i16,
}

impl Levels {
    fn of_optional_child(self) -> Self {
        Self { definition: self.definition + 1, ..self }
    }

    fn of_repeated_child(self) -> Self {
        Self { definition: self.definition + 1, repetition: self.repetition + 1 }
    }
}

/// Returns the fields of a row. Fails if one has a type that cannot become JSON.
pub(super) fn read(metadata: &FileMetaData) -> Result<Vec<Field>, String> {
    let columns = metadata.schema_descr().columns();
    if columns.is_empty() {
        return Err("the file has no columns".into());
    }
    if let Some(deep) = columns.iter().find(|each| each.path().parts().len() > Limits::MAX_NESTING)
    {
        let name = Quoted(&deep.path().parts()[0]);
        return Err(format!("the column {name} nests deeper than {}", Limits::MAX_NESTING));
    }
    // Old writers, such as Impala, store text as plain bytes. Arrow and Spark mark their text, and
    // also add metadata of their own.
    let marks_text = metadata.key_value_metadata().is_some_and(|entries| !entries.is_empty())
        || columns.iter().any(|column| column.converted_type() == ConvertedType::UTF8);

    let mut reader = SchemaReader { next_column: 0, marks_text };
    let read_field = |field: &Type| {
        let name = Quoted(field.name());
        reader.field(field, Levels::default()).map_err(|unsupported| {
            format!("the column {name} has the type {unsupported}, which cannot be read")
        })
    };
    metadata.schema().get_fields().iter().map(AsRef::as_ref).map(read_field).collect()
}

/// Walks through a schema in the order of its columns. Its errors name the unsupported type.
struct SchemaReader {
    next_column: usize,
    marks_text: bool,
}

impl SchemaReader {
    fn field(&mut self, field: &Type, parent: Levels) -> Result<Field, String> {
        let node = match field.get_basic_info().repetition() {
            Repetition::REQUIRED => self.node(field, parent)?,
            Repetition::OPTIONAL => self.node(field, parent.of_optional_child())?,
            Repetition::REPEATED => {
                let entry = parent.of_repeated_child();
                let element = Box::new(self.node(field, entry)?);
                let columns = element.columns.clone();
                let shape = Shape::List { entry, element };
                Node { columns, definition_level: parent.definition, shape }
            }
        };
        Ok(Field { name: field.name().into(), node })
    }

    /// Returns the node for one occurrence of `field`, which is present at `levels`.
    fn node(&mut self, field: &Type, levels: Levels) -> Result<Node, String> {
        let first_column = self.next_column;
        let shape = if field.is_primitive() {
            self.next_column += 1;
            Shape::Value(ValueType::of(field, self.marks_text)?)
        } else {
            self.group(field, levels)?
        };
        let columns = first_column..self.next_column;
        Ok(Node { columns, definition_level: levels.definition, shape })
    }

    fn group(&mut self, group: &Type, levels: Levels) -> Result<Shape, String> {
        let info = group.get_basic_info();
        let entry = levels.of_repeated_child();
        match (info.converted_type(), group.get_fields()) {
            (ConvertedType::LIST, [repeated]) if is_repeated(repeated) => {
                let element = match wrapped_element(group, repeated) {
                    Some(element) => self.field(element, entry)?.node,
                    None => self.node(repeated, entry)?,
                };
                Ok(Shape::List { entry, element: Box::new(element) })
            }
            (ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE, [repeated])
                if is_repeated(repeated) && repeated.is_group() =>
            {
                let [key, value] = repeated.get_fields() else {
                    return Err("MAP without values".into());
                };
                let key = Box::new(self.field(key, entry)?.node);
                let value = Box::new(self.field(value, entry)?.node);
                Ok(Shape::Map { entry, key, value })
            }
            (ConvertedType::NONE, fields @ [_, ..]) if info.logical_type_ref().is_none() => {
                let fields = fields.iter().map(|field| self.field(field, levels));
                Ok(Shape::Struct(fields.collect::<Result<_, _>>()?))
            }
            _ => Err(info.logical_type_ref().map_or("GROUP".into(), |kind| format!("{kind:?}"))),
        }
    }
}

fn is_repeated(field: &Type) -> bool {
    field.get_basic_info().repetition() == Repetition::REPEATED
}

/// Returns the element of a list, if the `repeated` field only wraps it, as the standard asks.
///
/// Older writers repeat the element itself. The standard gives these rules to recognise that.
fn wrapped_element<'a>(list: &Type, repeated: &'a Type) -> Option<&'a Type> {
    let has_old_name =
        repeated.name() == "array" || repeated.name() == format!("{}_tuple", list.name());
    if repeated.is_primitive() || has_old_name {
        return None;
    }
    match repeated.get_fields() {
        [element] if !is_repeated(element) => Some(element),
        _ => None,
    }
}
