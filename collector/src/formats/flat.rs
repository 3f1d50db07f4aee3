//! A fast scanner for the most common JSON record: no nesting, no white space and no escapes.
//!
//! Parsing takes most of the time of a republish, and this scanner is much faster than serde_json.
//! It never reports an error. Whatever it does not recognise, valid or not, is left to serde_json.
//!
//! Each `*_end` function returns the offset just after the token that begins at `start`, or `None`
//! if it does not recognise the token.

/// A word in which each of the eight bytes is 1. Multiplying it by a byte repeats that byte.
const LOW_BITS: u64 = 0x0101_0101_0101_0101;
/// A word in which each of the eight bytes has only its highest bit set.
const HIGH_BITS: u64 = 0x8080_8080_8080_8080;
/// The bytes below this one are control characters, which a JSON string must escape.
const FIRST_PRINTABLE: u8 = 0x20;

/// Calls `visit_field` with the name and the JSON value of each field of the object `text`.
///
/// Returns `None` if `text` is not a flat object, or as soon as `visit_field` returns `None`.
#[inline]
pub(super) fn scan<'a>(
    text: &'a str,
    mut visit_field: impl FnMut(&'a str, &'a str) -> Option<()>,
) -> Option<()> {
    let bytes = text.as_bytes();
    // The offset of the `{` or `,` before the next field.
    let mut offset = 0;
    loop {
        let separator = if offset == 0 { b'{' } else { b',' };
        if *bytes.get(offset)? != separator {
            break;
        }
        let opening_quote = offset + 1;
        let colon = string_end(bytes, opening_quote)?;
        if bytes.get(colon) != Some(&b':') {
            return None;
        }
        let end = value_end(bytes, colon + 1)?;
        let name = &text[opening_quote + 1..colon - 1];
        let value = &text[colon + 1..end];
        visit_field(name, value)?;
        offset = end;
    }
    let is_complete = offset > 0 && &bytes[offset..] == b"}";
    is_complete.then_some(())
}

#[inline]
fn value_end(bytes: &[u8], start: usize) -> Option<usize> {
    let literal_end =
        |literal: &[u8]| bytes[start..].starts_with(literal).then_some(start + literal.len());
    match *bytes.get(start)? {
        b'"' => string_end(bytes, start),
        b't' => literal_end(b"true"),
        b'f' => literal_end(b"false"),
        b'n' => literal_end(b"null"),
        first => {
            let sign_length = usize::from(first == b'-');
            unsigned_number_end(bytes, start + sign_length)
        }
    }
}

/// Recognises digits with an optional fraction, but no exponent.
#[inline]
fn unsigned_number_end(bytes: &[u8], start: usize) -> Option<usize> {
    let integer_end = digits_end(bytes, start)?;
    let has_leading_zero = bytes[start] == b'0' && integer_end != start + 1;
    if has_leading_zero {
        return None;
    }
    let has_fraction = bytes.get(integer_end) == Some(&b'.');
    if has_fraction { digits_end(bytes, integer_end + 1) } else { Some(integer_end) }
}

#[inline]
fn digits_end(bytes: &[u8], start: usize) -> Option<usize> {
    let count = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    (count > 0).then_some(start + count)
}

/// Recognises a string without escapes.
///
/// It searches eight bytes at a time for the first quote, backslash or control character. The
/// string is recognised if that byte is a quote.
#[inline]
fn string_end(bytes: &[u8], start: usize) -> Option<usize> {
    if bytes.get(start) != Some(&b'"') {
        return None;
    }
    let mut offset = start + 1;
    while let Some(chunk) = bytes[offset..].first_chunk() {
        let word = u64::from_le_bytes(*chunk);
        let special_bytes = mark_bytes_below(word, FIRST_PRINTABLE)
            | mark_bytes_equal_to(word, b'"')
            | mark_bytes_equal_to(word, b'\\');
        if special_bytes != 0 {
            offset += special_bytes.trailing_zeros() as usize / 8;
            return (bytes[offset] == b'"').then_some(offset + 1);
        }
        offset += chunk.len();
    }
    // Fewer than eight bytes are left.
    let is_special = |&byte: &u8| byte == b'"' || byte == b'\\' || byte < FIRST_PRINTABLE;
    offset += bytes[offset..].iter().position(is_special)?;
    (bytes[offset] == b'"').then_some(offset + 1)
}

/// Returns a word whose lowest set bit is in the first byte of `word` that is less than `limit`,
/// or 0 if there is no such byte.
///
/// Only that bit is reliable, because the subtraction can borrow from the bytes after it.
#[inline]
fn mark_bytes_below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(LOW_BITS * u64::from(limit)) & !word & HIGH_BITS
}

/// Does the same as [`mark_bytes_below`], for the first byte that equals `byte`.
#[inline]
fn mark_bytes_equal_to(word: u64, byte: u8) -> u64 {
    // The XOR turns each matching byte into 0.
    mark_bytes_below(word ^ (LOW_BITS * u64::from(byte)), 1)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::value::RawValue;

    use super::*;

    /// Returns `text` with up to two characters inserted, replaced or removed.
    fn mutate(text: &str, alphabet: &[char], rng: &mut fastrand::Rng) -> String {
        let mut characters: Vec<_> = text.chars().collect();
        for _ in 0..rng.u8(..3) {
            let start = rng.usize(..characters.len());
            let end = start + rng.usize(..2);
            let inserted =
                if rng.bool() { Some(alphabet[rng.usize(..alphabet.len())]) } else { None };
            characters.splice(start..end, inserted);
        }
        String::from_iter(characters)
    }

    #[test]
    fn serde_json_finds_the_same_fields_in_every_accepted_object() {
        let valid = r#"{"id":"sku-00000001","名":"é","a":-0.50,"b":0,"c":120,"d":true,"e":false,"f":null,"":""}"#;
        let alphabet: Vec<_> = "\"\\{}[],:.-+0 9eEtn\t\u{1}\u{7f}é!#]".chars().collect();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..50_000 {
            let text = mutate(valid, &alphabet, &mut rng);
            let mut fields = BTreeMap::new();
            let scanned = scan(&text, |name, value| {
                let is_new = fields.insert(name, value).is_none();
                is_new.then_some(())
            });
            if scanned.is_none() {
                continue;
            }
            let parsed: BTreeMap<&str, &RawValue> = serde_json::from_str(&text).expect(&text);
            let expected = parsed.into_iter().map(|(name, value)| (name, value.get()));
            assert!(expected.eq(fields), "{text}");
            accepted += 1;
        }
        assert!((20_000..45_000).contains(&accepted), "{accepted}");
    }
}
