//! Writes an INET6 value as MariaDB does.

use std::{net::Ipv6Addr, ops::Range};

/// Returns the text that a query shows for `address`.
///
/// It differs from the standard form in two ways. Even a single zero group becomes `::`, and an
/// address with exactly six leading zero groups ends in the form of an IPv4 address.
pub(super) fn format_inet6(address: Ipv6Addr) -> String {
    let groups = address.segments();
    let zeros = longest_zero_run(&groups);
    if let Some(ipv4) = address.to_ipv4() {
        if zeros == (0..6) {
            return format!("::{ipv4}");
        }
        if zeros == (0..5) {
            return format!("::ffff:{ipv4}");
        }
    }
    let join = |groups: &[u16]| {
        let texts: Vec<_> = groups.iter().map(|group| format!("{group:x}")).collect();
        texts.join(":")
    };
    if zeros.is_empty() {
        return join(&groups);
    }
    format!("{}::{}", join(&groups[..zeros.start]), join(&groups[zeros.end..]))
}

/// Returns the first of the longest runs of zeros.
fn longest_zero_run(groups: &[u16]) -> Range<usize> {
    let mut longest = 0..0;
    for start in 0..groups.len() {
        let length = groups[start..].iter().take_while(|&&group| group == 0).count();
        if length > longest.len() {
            longest = start..start + length;
        }
    }
    longest
}
