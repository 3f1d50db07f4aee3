//! Checks for sections that come in several kinds, such as sources and targets.
//!
//! One key of such a section selects the kind, as `mysql` does in a source. Most of the other keys
//! are valid only with certain kinds.

/// Returns the name and the value of the one key in `kinds` that is set.
pub(super) fn select_kind<const N: usize>(
    kinds: [(&'static str, Option<String>); N],
) -> Result<(&'static str, String), String> {
    let names: Vec<_> = kinds.iter().map(|(name, _)| format!("`{name}`")).collect();
    let mut set_kinds = kinds.into_iter().filter_map(|(name, value)| Some((name, value?)));
    match (set_kinds.next(), set_kinds.next()) {
        (Some(only), None) => Ok(only),
        _ => Err(format!("set exactly one of {}", names.join(", "))),
    }
}

/// Fails if `key` has a value although `kind` is not one of the kinds that the key is valid for.
pub(super) fn check_key<T>(
    kind: &str,
    key: &str,
    value: &Option<T>,
    valid_for: &[&str],
) -> Result<(), String> {
    if value.is_some() && !valid_for.contains(&kind) {
        return Err(format!("`{key}` does not go with `{kind}`"));
    }
    Ok(())
}
