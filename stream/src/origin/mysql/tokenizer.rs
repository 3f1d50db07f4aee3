//! Splits an SQL statement into words, quoted strings and punctuation marks.

/// Returns the tokens of `sql`, without whitespace, semicolons and comments.
///
/// The content of a `/*! … */` comment is kept, because the server executes it.
pub(super) fn tokenize(mut sql: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = sql.chars().next() {
        if let Some(length) = ignored_length(sql, first) {
            sql = &sql[length..];
            continue;
        }
        let (token, rest) = sql.split_at(token_length(sql, first));
        tokens.push(token);
        sql = rest;
    }
    tokens
}

/// Returns how many bytes to skip at the start of `sql`, or `None` if a token starts there.
fn ignored_length(sql: &str, first: char) -> Option<usize> {
    let end_of = |mark: &str| sql.find(mark).map_or(sql.len(), |index| index + mark.len());
    if sql.starts_with("/*!") || sql.starts_with("/*M!") {
        // Only the opening mark and the version number of an executable comment are skipped.
        let opening_length = end_of("!");
        let version_length = sql[opening_length..].bytes().take_while(u8::is_ascii_digit).count();
        Some(opening_length + version_length)
    } else if sql.starts_with("*/") {
        // This closes an executable comment.
        Some("*/".len())
    } else if sql.starts_with("/*") {
        Some(end_of("*/"))
    } else if first == '#' || sql.starts_with("-- ") {
        Some(end_of("\n"))
    } else if first == ';' || (first.is_ascii() && first.is_whitespace()) {
        Some(1)
    } else {
        None
    }
}

/// Returns the length of the token at the start of `sql`.
fn token_length(sql: &str, first: char) -> usize {
    match first {
        '\'' | '"' | '`' => quoted_length(sql.as_bytes()),
        _ if is_word_char(first) => sql.find(|next| !is_word_char(next)).unwrap_or(sql.len()),
        _ => 1,
    }
}

/// Returns the length of the quoted string or name at the start of `sql`, including its quotes.
fn quoted_length(sql: &[u8]) -> usize {
    let quote = sql[0];
    let mut index = 1;
    while let Some(&byte) = sql.get(index) {
        let is_backslash_escape = byte == b'\\' && quote != b'`';
        let is_doubled_quote = byte == quote && sql.get(index + 1) == Some(&quote);
        if is_backslash_escape || is_doubled_quote {
            index += 2;
        } else if byte == quote {
            return index + 1;
        } else {
            index += 1;
        }
    }
    sql.len()
}

fn is_word_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$') || !character.is_ascii()
}

/// Returns true if `token` is a word or a quoted name.
pub(super) fn can_be_identifier(token: &str) -> bool {
    token.starts_with(|first| is_word_char(first) || first == '`' || first == '"')
}

/// Returns the name that `token` stands for, without its quotes.
pub(super) fn unquote(token: &str) -> String {
    for quote in ["`", "\""] {
        if let Some(name) = token.strip_prefix(quote).and_then(|rest| rest.strip_suffix(quote)) {
            return name.replace(&quote.repeat(2), quote);
        }
    }
    token.into()
}
