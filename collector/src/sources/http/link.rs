//! Parses a `Link` header, as RFC 8288 defines it.
//!
//! It also accepts the usual mistakes whose meaning is clear: single quotes, a URL without angle
//! brackets, and a missing separator. Anything else is an error, because it may hide a next page.

use url::Url;

/// The names of the relation that leads to the next page.
const NEXT_RELATIONS: [&str; 2] = ["next", "http://www.iana.org/assignments/relation/next"];
const WHITE_SPACE: [char; 2] = [' ', '\t'];

/// Returns the target of the link to the page after `page_url`, if `header` has one.
///
/// A header looks like `<a>; rel="prev", <b>; rel="next last"`. The error does not repeat it,
/// because its URLs may contain secrets.
pub(super) fn next_link<'a>(header: &'a str, page_url: &Url) -> Result<Option<&'a str>, String> {
    let malformed = || {
        "the `Link` header cannot be parsed, so it is not known whether there is a next page; \
         a link must look like <URL>; rel=\"next\""
    };
    let mut parser = Parser { rest: header };
    loop {
        parser.skip(&[' ', '\t', ',']);
        if parser.rest.is_empty() {
            return Ok(None);
        }
        let link = parser.link().ok_or_else(malformed)?;
        if link.is_next().ok_or_else(malformed)? && link.starts_at(page_url) {
            return Ok(Some(link.target));
        }
    }
}

struct Link<'a> {
    target: &'a str,
    parameters: Vec<(&'a str, String)>,
}

impl Link<'_> {
    /// Returns the value of a parameter. If it is repeated, the first one counts.
    fn parameter(&self, wanted: &str) -> Option<&str> {
        let found = self.parameters.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|(_, value)| value.as_str())
    }

    /// Returns whether the link has the relation `next`, or `None` if it has no valid relation.
    fn is_next(&self) -> Option<bool> {
        let Some(relations) = self.parameter("rel") else {
            // The older `rev` gives a relation in the other direction.
            return self.parameter("rev").map(|_| false);
        };
        let relations = relations.to_ascii_lowercase();
        let names = relations.split([' ', '\t', ',', '\'']).filter(|name| !name.is_empty());
        let names: Vec<_> = names.collect();
        let is_valid = |name: &&str| name.chars().all(is_url_character);
        if names.is_empty() || !names.iter().all(is_valid) {
            return None;
        }
        Some(names.iter().any(|name| NEXT_RELATIONS.contains(name)))
    }

    /// Returns false if an `anchor` says that the link belongs to something other than the page.
    fn starts_at(&self, page_url: &Url) -> bool {
        let Some(anchor) = self.parameter("anchor") else { return true };
        // The query and the host are ignored, because a server may spell its own URL differently.
        let is_page = |url: Url| url.path() == page_url.path() && url.fragment().is_none();
        page_url.join(anchor).ok().is_none_or(is_page)
    }
}

fn is_url_character(character: char) -> bool {
    character.is_ascii_graphic() && !"\"<>\\`".contains(character)
}

/// Reads a header from left to right. A method returns `None` if the text is malformed.
struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn link(&mut self) -> Option<Link<'a>> {
        let target = self.target()?;
        let mut parameters = Vec::new();
        loop {
            self.skip(&[' ', '\t', ';']);
            if self.rest.is_empty() || self.rest.starts_with([',', '<']) {
                return Some(Link { target, parameters });
            }
            parameters.push(self.parameter()?);
        }
    }

    fn target(&mut self) -> Option<&'a str> {
        if self.take('<') {
            let target = self.take_until(&['>', '<']);
            return self.take('>').then_some(target);
        }
        let target = self.take_until(&[';']).trim_end();
        (!target.is_empty() && target.chars().all(is_url_character)).then_some(target)
    }

    fn parameter(&mut self) -> Option<(&'a str, String)> {
        let name = self.take_until(&['=', ';', ',', ' ', '\t']);
        let is_in_token =
            |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_in_token) {
            return None;
        }
        self.skip(&WHITE_SPACE);
        if !self.take('=') {
            return Some((name, String::new()));
        }
        self.skip(&WHITE_SPACE);
        if self.take('"') {
            return Some((name, self.rest_of_quoted_string()?));
        }
        // An equals sign would belong to another parameter, whose separator is missing.
        let value = self.take_until(&[';', ',', '<']).trim_end();
        let hides_parameter = value.contains(WHITE_SPACE) && value.contains('=');
        (!hides_parameter).then(|| (name, value.into()))
    }

    fn rest_of_quoted_string(&mut self) -> Option<String> {
        let mut value = String::new();
        let mut characters = self.rest.chars();
        loop {
            match characters.next()? {
                '"' => break,
                '\\' => value.push(characters.next()?),
                other => value.push(other),
            }
        }
        self.rest = characters.as_str();
        Some(value)
    }

    fn skip(&mut self, characters: &[char]) {
        self.rest = self.rest.trim_start_matches(characters);
    }

    /// Moves past `expected` if that comes next, and returns whether it did.
    fn take(&mut self, expected: char) -> bool {
        let Some(rest) = self.rest.strip_prefix(expected) else { return false };
        self.rest = rest;
        true
    }

    /// Returns the text up to the first of `ends`, or to the end of the header.
    fn take_until(&mut self, ends: &[char]) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(header: &str) -> Result<Option<&str>, String> {
        next_link(header, &"http://example.com/a".parse().unwrap())
    }

    #[test]
    fn finds_the_next_link_among_others() {
        for header in [
            r#"</a?x=1,2>; rel="prev", </b;c,d>; title=x; REL="last Next""#,
            r#", </a>;rel=prev,, </b;c,d> ; crossorigin ; rel = next , </z>; rel=last"#,
            r#"</a>; title="<x>; rel=next, \"y\""; rel=prev, </b;c,d>; title="a<b"; rel="n\ext""#,
            r#"</x>; rel=next; anchor="/other", </b;c,d>; anchor=""; rel=next"#,
            r#"</b;c,d>; title*=UTF-8'de'n%c3%a4chste; type=text/csv; rel='last next'"#,
            r#"</a>; rel=prev </b;c,d> rel="next""#,
        ] {
            assert_eq!(next(header), Ok(Some("/b;c,d")), "{header}");
        }
        assert_eq!(next(r#"/a; rel="prev", /b?x=1,2; rel="next""#), Ok(Some("/b?x=1,2")));
    }

    #[test]
    fn other_relations_and_parameters_are_not_a_next_link() {
        for header in [
            "",
            r#"</a>; rel="prev"; title="next""#,
            r#"</a>; rel="next-archive""#,
            r#"</a>; title="x; rel=next"; rel=prev"#,
            "</a>; rel=prev; rel=next",
            "</a>; rev=next",
        ] {
            assert_eq!(next(header), Ok(None), "{header}");
        }
    }

    #[test]
    fn a_header_that_cannot_be_parsed_is_an_error() {
        for header in [
            "</b; rel=next",
            "</b>",
            "/b",
            "</b>; next",
            "</b>; rel:next",
            "</b>, rel=next",
            "</b>; rel=\"next",
            "</b>; rel=next\"",
            "</b>; rel=“next”",
            "</a>; rel=prev /b rel=next",
            "</a>; rel=prev, nonsense",
        ] {
            assert!(next(header).is_err_and(|cause| cause.contains("`Link`")), "{header}");
        }
    }
}
