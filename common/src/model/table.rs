//! The keys of a dataset that has tables. Each starts with its table's name.

/// Separates a table's name from the rest of a key, as in `cities:1101`.
const TABLE_SEPARATOR: u8 = b':';

/// Returns the name of the table to which `key` belongs, in a dataset that has tables.
#[inline]
pub fn table_of(key: &[u8]) -> Option<&[u8]> {
    Some(&key[..key.iter().position(|&byte| byte == TABLE_SEPARATOR)?])
}

/// Returns true if `key` belongs to `table`. `None` stands for the whole dataset.
#[inline]
pub fn is_in_table(key: &[u8], table: Option<&str>) -> bool {
    table.is_none_or(|table| table_of(key) == Some(table.as_bytes()))
}

/// Returns the key in the dataset of the record that has `key` in `table`.
pub fn key_in_table(table: &str, key: &str) -> String {
    format!("{table}{}{key}", char::from(TABLE_SEPARATOR))
}
