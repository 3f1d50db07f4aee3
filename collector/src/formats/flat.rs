//! A quick way through the commonest JSON record: flat, compact, and without escapes.
//!
//! Parsing is most of a republish, and this is much quicker than serde_json. It only
//! ever accepts. Whatever it does not recognise, valid or not, is left to serde_json.

/// Calls `field` with the name and the JSON value of each field. `None` if `text` is of another kind.
#[inline]
pub(super) fn scan<'a>(
    text: &'a str,
    mut field: impl FnMut(&'a str, &'a str) -> Option<()>,
) -> Option<()> {
    let (bytes, mut at) = (text.as_bytes(), 0);
    while *bytes.get(at)? == if at == 0 { b'{' } else { b',' } {
        let colon = string_end(bytes, at + 1).filter(|&end| bytes.get(end) == Some(&b':'))?;
        let end = value_end(bytes, colon + 1)?;
        field(&text[at + 2..colon - 1], &text[colon + 1..end])?;
        at = end;
    }
    (at > 0 && &bytes[at..] == b"}").then_some(())
}

#[inline]
fn value_end(bytes: &[u8], start: usize) -> Option<usize> {
    let word = |word: &[u8]| bytes[start..].starts_with(word).then_some(start + word.len());
    match *bytes.get(start)? {
        b'"' => string_end(bytes, start),
        b't' => word(b"true"),
        b'f' => word(b"false"),
        b'n' => word(b"null"),
        first => number_end(bytes, start + usize::from(first == b'-')),
    }
}

#[inline]
fn number_end(bytes: &[u8], start: usize) -> Option<usize> {
    let digits_end = |from: usize| {
        let count = bytes[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    let end = digits_end(start).filter(|&end| bytes[start] != b'0' || end == start + 1)?;
    if bytes.get(end) == Some(&b'.') { digits_end(end + 1) } else { Some(end) }
}

/// Looks at eight bytes at a time for the first quote, backslash or control character.
#[inline]
fn string_end(bytes: &[u8], start: usize) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word & (ONES << 7);
    let mut at = bytes.get(start).filter(|&&byte| byte == b'"').map(|_| start + 1)?;
    while let Some(chunk) = bytes[at..].first_chunk() {
        let word = u64::from_le_bytes(*chunk);
        let found =
            below(word, 0x20) | below(word ^ (ONES * 0x22), 1) | below(word ^ (ONES * 0x5C), 1);
        if found != 0 {
            at += found.trailing_zeros() as usize / 8;
            return (bytes[at] == b'"').then_some(at + 1);
        }
        at += 8;
    }
    at += bytes[at..].iter().position(|&byte| byte == b'"' || byte == b'\\' || byte < 0x20)?;
    (bytes[at] == b'"').then_some(at + 1)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::value::RawValue;

    use super::*;

    #[test]
    fn whatever_it_accepts_serde_json_reads_the_same_way() {
        let good = r#"{"id":"sku-00000001","名":"é","a":-0.50,"b":0,"c":120,"d":true,"e":false,"f":null,"":""}"#;
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        let pieces: Vec<_> = "\"\\{}[],:.-+0 9eEtn\t\u{1}\u{7f}é!#]".chars().collect();
        for _ in 0..50_000 {
            let mut text: Vec<_> = good.chars().collect();
            for _ in 0..rng.u8(..3) {
                let at = rng.usize(..text.len());
                text.splice(
                    at..at + rng.usize(..2),
                    rng.bool().then(|| pieces[rng.usize(..pieces.len())]),
                );
            }
            let (text, mut fields) = (String::from_iter(text), BTreeMap::new());
            if scan(&text, |name, value| fields.insert(name, value).is_none().then_some(()))
                .is_some()
            {
                let theirs: BTreeMap<&str, &RawValue> = serde_json::from_str(&text).expect(&text);
                assert!(
                    theirs.into_iter().map(|(name, value)| (name, value.get())).eq(fields),
                    "{text}"
                );
                accepted += 1;
            }
        }
        assert!((20_000..45_000).contains(&accepted), "{accepted}");
    }
}
