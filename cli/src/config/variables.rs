//! Substitutes environment variables in the strings of the config file.
//!
//! `${NAME}` is replaced by the variable's value. `$${` is an escape for a literal `${`.

use toml::{Spanned, de::DeValue};

use super::ConfigError;

/// Returns the value of an environment variable.
pub(super) type Environment = dyn Fn(&str) -> Option<String>;

/// Substitutes variables, and remembers which strings may contain secrets.
pub(super) struct Substitution<'a> {
    environment: &'a Environment,
    /// The strings that were changed by substitution, or that look like URLs.
    secrets: Vec<String>,
}

impl<'a> Substitution<'a> {
    pub(super) fn new(environment: &'a Environment) -> Self {
        Self { environment, secrets: Vec::new() }
    }

    /// Substitutes the variables in all strings within `value`.
    pub(super) fn apply(&mut self, value: &mut Spanned<DeValue<'_>>) -> Result<(), ConfigError> {
        let span = value.span();
        match value.get_mut() {
            DeValue::Table(table) => {
                for (_, field) in table.iter_mut() {
                    self.apply(field)?;
                }
            }
            DeValue::Array(array) => {
                for item in array.iter_mut() {
                    self.apply(item)?;
                }
            }
            DeValue::String(text) => {
                let substituted = self
                    .substitute(text)
                    .map_err(|message| ConfigError { span: Some(span), message })?;
                if substituted != *text || text.contains("://") {
                    self.secrets.push(substituted.clone());
                }
                *text = substituted.into();
            }
            _ => {}
        }
        Ok(())
    }

    /// Removes possible secrets from an error message. serde quotes the values that it rejects.
    pub(super) fn hide_secrets(&self, message: &str) -> String {
        let mut message = message.to_owned();
        for secret in &self.secrets {
            message = message.replace(&format!("{secret:?}"), "\"…\"");
        }
        message
    }

    fn substitute(&self, text: &str) -> Result<String, String> {
        let mut result = String::new();
        let mut remaining = text;
        while let Some((before, after)) = remaining.split_once("${") {
            result.push_str(before);
            let is_escaped = before.ends_with('$');
            if is_escaped {
                // `before` already ended with the `$` of the literal `${`.
                result.push('{');
                remaining = after;
                continue;
            }
            let (name, after_name) = after.split_once('}').ok_or("a `${` is never closed")?;
            let Some(value) = (self.environment)(name) else {
                return Err(format!("the environment variable {name} is not set"));
            };
            result.push_str(&value);
            remaining = after_name;
        }
        result.push_str(remaining);
        Ok(result)
    }
}
