//! Cuts a record down to some of its fields, and leaves their JSON as it is.

use snapsync_common::{Field, json};

/// Returns an object with only those members of `record` that `fields` name.
///
/// The nesting and the order stay. A field that the record lacks is left out.
pub(super) fn project(record: &[u8], fields: &[&str]) -> Vec<u8> {
    let mut output = Vec::new();
    write_object(record, fields, &mut output);
    output
}

/// Writes the selected members of `object`. Returns false if there are none.
fn write_object(object: &[u8], paths: &[&str], output: &mut Vec<u8>) -> bool {
    output.push(b'{');
    let members_start = output.len();
    for member in json::members(object) {
        let name = member.name();
        let inner_paths: Vec<_> =
            paths.iter().filter_map(|path| Field::path_within(path, &name)).collect();
        if inner_paths.is_empty() {
            continue;
        }
        let member_start = output.len();
        if member_start > members_start {
            output.push(b',');
        }
        output.extend(member.quoted_name);
        output.push(b':');
        // A path that ends at this member selects all of it.
        match inner_paths.into_iter().collect::<Option<Vec<_>>>() {
            None => output.extend(member.value),
            Some(inner_paths) => {
                if !write_nested(member.value, &inner_paths, output) {
                    output.truncate(member_start);
                }
            }
        }
    }
    let has_members = output.len() > members_start;
    output.push(b'}');
    has_members
}

/// Writes what `paths` select within `value`. Returns false if that is nothing.
fn write_nested(value: &[u8], paths: &[&str], output: &mut Vec<u8>) -> bool {
    match value.first() {
        Some(b'{') => write_object(value, paths, output),
        Some(b'[') => {
            let mut has_selected = false;
            output.push(b'[');
            for (position, element) in json::elements(value).enumerate() {
                if position > 0 {
                    output.push(b',');
                }
                has_selected |= write_nested(element, paths, output);
            }
            output.push(b']');
            has_selected
        }
        // In an array, this keeps the other elements in their places.
        _ => {
            output.extend(b"null");
            false
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selects_members_along_dots_and_through_arrays() {
        let record = br#"{"a":1.50,"b":{"c":null,"d":2},"b.e":3,"l":[{"x":1,"y":2},{"y":3},4]}"#;
        for (fields, expected) in [
            (&["b.c", "a"][..], r#"{"a":1.50,"b":{"c":null}}"#),
            (&["b.c", "b"], r#"{"b":{"c":null,"d":2}}"#),
            (&["b.e"], r#"{"b.e":3}"#),
            (&["l.x"], r#"{"l":[{"x":1},{},null]}"#),
            (&["a.z", "b.z", "l.z", "z"], "{}"),
        ] {
            assert_eq!(String::from_utf8(project(record, fields)).unwrap(), expected);
        }
    }
}
