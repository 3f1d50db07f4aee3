use serde::Deserialize;

use crate::{row::Row, work::Place};

/// A cache key with columns in it: `product:{id}`. `{{` and `}}` stand for braces.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Template(Vec<Piece>);

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Letter(char),
    Column(String),
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (mut pieces, mut letters) = (Vec::new(), text.chars().peekable());
        while let Some(letter) = letters.next() {
            let is_doubled = matches!(letter, '{' | '}') && letters.next_if_eq(&letter).is_some();
            pieces.push(if letter == '{' && !is_doubled {
                let name: String =
                    std::iter::from_fn(|| letters.next_if(|letter| *letter != '}')).collect();
                letters.next().ok_or(format!("a brace in {text:?} is never closed"))?;
                Piece::Column(name.trim().into())
            } else {
                Piece::Letter(letter)
            });
        }
        if !pieces
            .iter()
            .any(|piece| matches!(piece, Piece::Letter(letter) if letter.is_alphanumeric()))
        {
            return Err(format!(
                "the key {text:?} needs a word of its own, or a resync would delete the keys of others"
            ));
        }
        Ok(Self(pieces))
    }
}

impl Template {
    pub(crate) fn columns(&self) -> impl Iterator<Item = &String> {
        self.0
            .iter()
            .filter_map(|piece| if let Piece::Column(name) = piece { Some(name) } else { None })
    }

    /// The key for `row`; `None` if one of its columns is NULL there.
    pub(crate) fn render(&self, row: &Row) -> Result<Option<Place>, String> {
        let mut key = String::with_capacity(self.0.len() + 16);
        for piece in &self.0 {
            match piece {
                Piece::Letter(letter) => key.push(*letter),
                Piece::Column(name) => match row.text(name)? {
                    Some(value) => key.push_str(&value),
                    None => return Ok(None),
                },
            }
        }
        Ok(Some(key.into()))
    }

    /// A pattern for SCAN that matches every key it can give. `known` is a column and its value.
    pub(crate) fn pattern(&self, known: Option<(&str, &str)>) -> String {
        let literal = |letter: char| {
            if "*?[]\\".contains(letter) { format!("\\{letter}") } else { letter.into() }
        };
        let piece = |piece: &Piece| match (piece, known) {
            (Piece::Letter(letter), _) => literal(*letter),
            (Piece::Column(name), Some((column, value))) if name.eq_ignore_ascii_case(column) => {
                value.chars().map(literal).collect()
            }
            (Piece::Column(_), _) => "*".into(),
        };
        self.0.iter().map(piece).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_stay_text_in_keys_and_patterns() {
        let template = Template::try_from("p*:{{{shop}}}:{id}".to_owned()).unwrap();
        let render = |id| template.render(&Row::of([("shop", r#""a?""#), ("ID", id)])).unwrap();
        assert_eq!([render("7"), render("null")], [Some("p*:{a?}:7".into()), None]);
        assert_eq!(template.pattern(Some(("shop", "a?"))), r"p\*:{a\?}:*");
    }
}
