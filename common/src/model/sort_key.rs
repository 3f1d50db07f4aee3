//! Encodes the values of an ordered index as bytes that sort in the same order as the values.
//!
//! No encoded value is the start of another, so several can be joined. None starts with the byte
//! [`AFTER_ALL`], and neither does UTF-8. Sort keys exist only in memory, and may change.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// Appending this to the start of a sort key gives a bound above all keys with that start.
pub const AFTER_ALL: u8 = 0xFF;
/// Ends a text or a number's digits. It sorts before any other byte.
const TERMINATOR: u8 = 0;

/// The first byte of an encoded number.
const NEGATIVE: u8 = 1;
const ZERO: u8 = 2;
const POSITIVE: u8 = 3;

/// How the values of a field compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Collation {
    /// By code point.
    Text,
    /// By the code points of the lower case.
    Nocase,
    /// By exact value.
    Number,
    /// By address, with all of IPv4 before IPv6.
    Ip,
}

impl Collation {
    /// Returns the collation that the suffix of a field names.
    pub fn from_suffix(suffix: &str) -> Option<Self> {
        match suffix.trim().to_ascii_lowercase().as_str() {
            "text" => Some(Self::Text),
            "nocase" => Some(Self::Nocase),
            "number" => Some(Self::Number),
            "ip" => Some(Self::Ip),
            _ => None,
        }
    }

    /// Appends `value` to `key`. If it does not fit, the error says what it should be.
    pub fn encode(self, value: &str, key: &mut Vec<u8>) -> Result<(), &'static str> {
        match self {
            Self::Text | Self::Nocase => {
                self.encode_prefix(value, key);
                key.push(TERMINATOR);
                Ok(())
            }
            Self::Number => encode_number(value.trim(), key).ok_or("a number"),
            Self::Ip => encode_ip(value.trim(), key).ok_or("an IP address"),
        }
    }

    /// Appends what every text that starts with `prefix` starts with when it is encoded.
    pub fn encode_prefix(self, prefix: &str, key: &mut Vec<u8>) {
        // UTF-8 has no byte above 0xF4, so adding 1 leaves room for the terminator.
        let mut append = |text: &str| key.extend(text.bytes().map(|byte| byte + 1));
        if self != Self::Nocase {
            return append(prefix);
        }
        for lower in prefix.chars().flat_map(char::to_lowercase) {
            // The Greek sigma has another lower case at the end of a word, or of a prefix.
            let lower = if lower == 'ς' { 'σ' } else { lower };
            append(lower.encode_utf8(&mut [0; 4]));
        }
    }

    /// Returns whether the values are texts, which have prefixes.
    pub fn is_textual(self) -> bool {
        matches!(self, Self::Text | Self::Nocase)
    }
}

/// Returns the values of a sort key whose fields all have the collation [`Collation::Text`].
pub(super) fn decode_texts(key: &[u8]) -> Vec<String> {
    let decode = |text: &[u8]| {
        let bytes: Vec<_> = text[..text.len() - 1].iter().map(|byte| byte - 1).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    key.split_inclusive(|&byte| byte == TERMINATOR).map(decode).collect()
}

/// Appends a number as its sign, its power of ten, and its digits without zeros at either end.
fn encode_number(text: &str, key: &mut Vec<u8>) -> Option<()> {
    let is_negative = text.starts_with('-');
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let exponent: i32 = exponent.parse().ok()?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if digits().next().is_none() || !digits().all(|digit| digit.is_ascii_digit()) {
        return None;
    }

    let is_zero = |digit: &u8| *digit == b'0';
    let leading_zeros = digits().take_while(is_zero).count();
    let digit_count = whole.len() + fraction.len();
    if leading_zeros == digit_count {
        key.push(ZERO);
        return Some(());
    }
    let trailing_zeros = digits().rev().take_while(is_zero).count();
    let power = i64::from(exponent) + whole.len() as i64 - leading_zeros as i64;
    let power = i32::try_from(power).ok()?;

    key.push(if is_negative { NEGATIVE } else { POSITIVE });
    let magnitude_start = key.len();
    // Flipping the sign bit makes negative powers sort first.
    key.extend((power ^ i32::MIN).to_be_bytes());
    key.extend(digits().take(digit_count - trailing_zeros).skip(leading_zeros));
    key.push(TERMINATOR);
    if is_negative {
        // Among negative numbers, the larger magnitude comes first.
        for byte in &mut key[magnitude_start..] {
            *byte = !*byte;
        }
    }
    Some(())
}

/// Appends an address as its IP version and its bytes.
fn encode_ip(text: &str, key: &mut Vec<u8>) -> Option<()> {
    match text.parse::<IpAddr>().ok()?.to_canonical() {
        IpAddr::V4(address) => {
            key.push(4);
            key.extend(address.octets());
        }
        IpAddr::V6(address) => {
            key.push(6);
            key.extend(address.octets());
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(collation: Collation, value: &str) -> Vec<u8> {
        let mut key = Vec::new();
        collation.encode(value, &mut key).unwrap();
        key
    }

    /// Checks that the groups are in ascending order, and that the values in a group are equal.
    fn assert_ascending(collation: Collation, groups: &[&[&str]]) {
        for group in groups {
            for value in *group {
                assert_eq!(encoded(collation, value), encoded(collation, group[0]), "{value}");
            }
        }
        for [lower, higher] in groups.array_windows() {
            let above_lower = [encoded(collation, lower[0]), vec![AFTER_ALL]].concat();
            assert!(above_lower < encoded(collation, higher[0]), "{lower:?} and {higher:?}");
        }
    }

    #[test]
    fn numbers_compare_by_their_exact_value() {
        assert_ascending(
            Collation::Number,
            &[
                &["-1e400"],
                &["-10", "-1E1", "-010.0"],
                &["-9.55"],
                &["-9.5"],
                &["-0.001"],
                &["0", "-0", "0.00", "+0e9"],
                &["0.05", ".05", "5e-2"],
                &["7.5", "7.50", " 7.5 "],
                &["10", "10."],
                &["9007199254740992"],
                &["9007199254740993"],
            ],
        );
    }

    #[test]
    fn texts_compare_by_code_point_with_or_without_their_case() {
        let texts: [&[&str]; 6] = [&["Z"], &["a"], &["a\0"], &["ab"], &["\u{ffff}"], &["😀"]];
        assert_ascending(Collation::Text, &texts);
        assert_ascending(
            Collation::Nocase,
            &[&["a", "A"], &["Z"], &["été", "ÉTÉ"], &["ΟΔΟΣ", "οδος"]],
        );
    }

    #[test]
    fn a_mapped_address_is_ipv4_and_all_of_ipv4_comes_first() {
        assert_ascending(
            Collation::Ip,
            &[
                &["1.2.3.4", "::ffff:1.2.3.4", "::FFFF:102:304"],
                &["10.0.0.0"],
                &["255.255.255.255"],
                &["::"],
                &["2001:db8::1", "2001:0DB8:0::1"],
            ],
        );
    }

    #[test]
    fn other_values_do_not_fit() {
        for text in ["", ".", "-", "1,5", "1e", "0x10", "NaN", "--1", "1e99999999999", "true"] {
            assert!(Collation::Number.encode(text, &mut Vec::new()).is_err(), "{text}");
        }
        for text in ["1.2.3", "1.2.3.0/24", "16909060", "01.2.3.4"] {
            assert!(Collation::Ip.encode(text, &mut Vec::new()).is_err(), "{text}");
        }
    }
}
